from pathlib import Path

import relight
from tests.waiting import until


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
