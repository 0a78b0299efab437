"""A run across two network namespaces, one of which is cut off without a word."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HEAD, FAR = "10.213.0.1", "10.213.0.2"


@pytest.mark.slow
@pytest.mark.starts_ray
def test_a_partitioned_node_is_left_behind_before_ray_gives_it_up():
    # In a namespace of its own, so that these addresses exist nowhere else.
    command = ["unshare", "--net", sys.executable, "-m", "tests.e2e.test_partition"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    seen = json.loads(done.stdout.splitlines()[-1])
    assert sorted(seen["addresses"]) == [HEAD, FAR]
    assert seen["attempts"] == [[2, "failed"], [1, "finished"]]
    assert seen["error"] == ["WorkerLost", True]
    assert seen["ray_thought_it_alive"]
    assert seen["from_step"] > 0


def ip(*words, prefix=()):
    subprocess.run([*prefix, "ip", *words], check=True)


def partition(folder):
    import os

    ip("link", "set", "lo", "up")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    import ray

    from tests.project import Project
    from tests.ray_cluster import RayCluster
    from tests.waiting import is_alive, until

    far = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    until(lambda: os.readlink(f"/proc/{far.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    there = ["nsenter", f"--net=/proc/{far.pid}/ns/net"]
    ip("link", "add", "near", "type", "veth", "peer", "name", "far", "netns", str(far.pid))
    for link, address, prefix in (("near", HEAD, ()), ("far", FAR, there)):
        ip("address", "add", f"{address}/30", "dev", link, prefix=prefix)
        ip("link", "set", link, "up", prefix=prefix)
    ip("link", "set", "lo", "up", prefix=there)

    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    with (
        RayCluster(env, node_ip_address=HEAD, num_cpus=0, resources={"seat": 1}) as cluster,
        Project(folder, cluster.address, None) as project,
    ):
        ray.init(cluster.address, _node_ip_address=HEAD, log_to_driver=False)
        node = cluster.add_node({"seat": 1}, options=[f"--node-ip-address={FAR}"], prefix=there)
        assert node.id
        seen = {"addresses": [entry["NodeManagerAddress"] for entry in ray.nodes()]}
        job = project.job(
            """
            import torch, torch.distributed as dist

            def train():
                loop(lambda step: dist.all_reduce(torch.ones(1)))
            """,
            workers={"min": 1, "max": 2},
            resources={"CPU": 0, "seat": 1},
            backend="gloo",
            checkpoint={"every_steps": 5},
            lease_s=5,
        )

        def cut():
            project.until(lambda run: run.checkpoints)
            # Packets vanish, and neither side gets an error.
            for link, address, prefix in (("near", FAR, ()), ("far", HEAD, there)):
                nobody = ["lladdr", "02:00:00:00:00:01", "nud", "permanent"]
                ip("neighbour", "replace", address, "dev", link, *nobody, prefix=prefix)
            project.until_training(attempt=2)
            seen["ray_thought_it_alive"] = all(entry["Alive"] for entry in ray.nodes())
            cut_off = project.notes(node=node.id)[0]["pid"]
            until(lambda: not is_alive(cut_off), "the cut-off trainer to be ended by its worker")
            project.raise_flag("finish")

        run = project.run(job, cut)
    return seen | {
        "attempts": [[attempt.workers, attempt.outcome] for attempt in run.attempts],
        "error": [run.attempts[0].error.type, run.attempts[0].error.node == node.id],
        "from_step": run.attempts[1].from_step,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(partition(Path(temporary))))
