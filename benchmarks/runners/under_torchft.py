"""The loop under torchft. It never saves: a restarted replica gets the state from a survivor.

Given a config alone, this starts a lighthouse and one torchrun for each replica. Those run this
file again, with the replica's number as well.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

HOST = "localhost"


def launch(config: dict) -> None:
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=config["workers"])
    address = f"http://127.0.0.1:{urlsplit(lighthouse.address()).port}"
    env = {**os.environ, "TORCHFT_LIGHTHOUSE": address, "no_proxy": f"{HOST},127.0.0.1"}
    torchrun = Path(sys.executable).with_name("torchrun")
    command = [torchrun, *config["torchrun_options"], __file__, json.dumps(config)]
    agents = [subprocess.Popen([*command, str(n)], env=env) for n in range(config["workers"])]
    for agent in agents:
        agent.wait()


def train(config: dict, replica: int) -> None:
    import torchft

    from benchmarks.runners.loop import Loop

    loop = Loop(config, replica)
    # torchft has no setting for the name that its checkpoint server advertises, and the machine's
    # own name may not resolve.
    socket.gethostname = lambda: HOST
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=loop.load_state_dict,
        state_dict=loop.state_dict,
        replica_id=f"replica{replica}",
        hostname=HOST,
        init_sync=False,  # the replicas have one seed
        # With these two every step has every replica's samples, as under the other runners.
        min_replica_size=config["workers"],
        use_async_quorum=False,
    )
    # torchft's DistributedDataParallel fails an assertion when gloo reports a dead peer, and so
    # loses the survivor. These hooks overlap the all-reduces with the backward pass, as it would.
    reductions = []
    for weight in loop.model.parameters():
        weight.register_post_accumulate_grad_hook(
            lambda weight: reductions.append(manager.allreduce(weight.grad))
        )
    while True:
        manager.start_quorum()
        step = manager.current_step() + 1
        loop.backward(step)
        while reductions:
            reductions.pop(0).wait()
        if manager.should_commit():
            loop.update(step)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [config]:
            launch(json.loads(config))
        case [config, replica]:
            train(json.loads(config), int(replica))
