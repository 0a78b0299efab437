from pathlib import Path

import httpx

import relight
from tests.waiting import until


def assert_needs_the_password(url, password):
    """And that it allows no web origin but its own."""

    def ask(**options):
        return httpx.post(f"{url}/deployments/filter", timeout=60, **options)

    assert ask().status_code == ask(auth=("relight", "wrong")).status_code == 401
    own = url.removesuffix("/api")
    for origin, allowed in ((own, own), ("http://elsewhere.invalid", None)):
        reply = ask(auth=tuple(password.split(":")), headers={"Origin": origin})
        assert reply.status_code == 200
        assert reply.headers.get("Access-Control-Allow-Origin") == allowed


class Served:
    """`relight serve`, on the tests' server."""

    def __init__(self, project, server, *flags):
        self.project, self.server = project, server
        self.process = project.start("serve", "job.yaml", *flags)
        until(lambda: "/deployments" in self.process.output() or self.process.poll() is not None)
        assert self.process.poll() is None

    def deployment(self, flow):
        flows, names = {"name": {"any_": [flow]}}, {"name": {"any_": [self.project.run_id]}}
        return self.server.post("deployments/filter", flows=flows, deployments=names)[0]

    def start(self, flow="relight-train", **parameters):
        path = f"deployments/{self.deployment(flow)['id']}/create_flow_run"
        return self.server.post(path, parameters=parameters)["id"]

    def run(self):
        [run] = until(
            lambda: Path(self.project.storage).exists() and relight.list_runs(self.project.storage)
        )
        return run
