"""Which GPUs and which interface a rank is given."""

import socket

import pytest

from relight import Job
from relight.errors import JobError, RelightError
from relight.job.model import parse_job
from relight.runtime.controller.launch import RankPlace, contexts
from relight.runtime.protocol.messages import Listening
from relight.runtime.trainer import rendezvous


def job(**fields):
    return parse_job({"entrypoint": "train.py:train", **fields})


def devices(gpus_of_ranks, node_has_gpus=True, **fields):
    places = [RankPlace("node", "", gpus, node_has_gpus=node_has_gpus) for gpus in gpus_of_ranks]
    return [
        (context.device_name, env.get("CUDA_VISIBLE_DEVICES"), env.get("HIP_VISIBLE_DEVICES"))
        for context, env in contexts(job(**fields), "run", 1, places, Listening("", 1, 1))
    ]


def test_each_rank_has_its_own_device_and_sees_its_neighbours_on_nvidia_and_amd():
    assert devices([("5",), ("2",)]) == [("cuda:0", "5,2", "5,2"), ("cuda:1", "5,2", "5,2")]
    assert [name for name, *_ in devices([("0", "1"), ("2", "3")])] == ["cuda:0", "cuda:2"]


def test_a_worker_with_no_gpu_sees_none_unless_the_job_says_which():
    assert devices([("3",), ()])[1] == devices([()])[0] == ("cpu", "", "")
    assert devices([()], env={"CUDA_VISIBLE_DEVICES": "1"}) == [("cpu", None, None)]
    assert devices([()], node_has_gpus=False) == [("cpu", None, None)]


@pytest.mark.parametrize(
    ("gpus", "backend"), [(0, "gloo"), (0.5, "gloo"), (1, "nccl"), (2, "nccl")]
)
def test_nccl_is_chosen_only_for_whole_gpus(gpus, backend):
    assert job(resources={"CPU": 1, "GPU": gpus}).process_group == backend


def test_gloo_and_nccl_are_pointed_at_the_nodes_address():
    assert rendezvous.interface("127.0.0.1") == {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "=lo",
    }


def test_a_listener_keeps_to_the_port_range_and_a_full_one_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        ports = job(ports=f"{first}-{first + 50}").port_range
        with rendezvous.listen_on("127.0.0.1", ports) as listener:
            assert first < listener.getsockname()[1] <= first + 50
        with pytest.raises(RelightError, match="Widen `ports`"):
            rendezvous.listen_on("127.0.0.1", ports[:1])


@pytest.mark.parametrize("ports", ["29500", "9-8", "0-9", "1-70000", "a-b"])
def test_a_port_range_that_is_none_is_refused(ports):
    with pytest.raises(JobError, match="FIRST-LAST"):
        job(ports=ports)


def test_a_job_with_no_port_range_is_recorded_without_the_field():
    assert "ports" not in Job(entrypoint="train.py:train").model_dump()
