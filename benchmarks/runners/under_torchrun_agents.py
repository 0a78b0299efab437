"""The loop under one torchrun agent for each node. One more agent waits to replace a lost one.

The rendezvous store lives in this process, so that the loss of no agent takes it along. SIGUSR1
starts the next replacement. With two waiting at once, torchrun restarts its workers for ever.
"""

import json
import signal
import subprocess
import sys
from pathlib import Path

from torch.distributed import TCPStore

RENDEZVOUS = "is_host=0,keep_alive_interval=1,keep_alive_max_attempt=3"
"""A silent agent is dropped after 3 s. With torchrun's defaults that would take 15 s."""


def main(config: str) -> None:
    store, nodes = TCPStore("127.0.0.1", 0, is_master=True), json.loads(config)["workers"]
    command = [
        *(Path(sys.executable).with_name("torchrun"), f"--nnodes={nodes}", "--nproc-per-node=1"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-id=bench"),
        *(f"--rdzv-conf={RENDEZVOUS}", "--local-addr=127.0.0.1", "--max-restarts=1000"),
        *(Path(__file__).with_name("under_torchrun.py"), config),
    ]
    agents = [subprocess.Popen(command) for _ in range(nodes + 1)]
    signal.signal(signal.SIGUSR1, lambda *_: agents.append(subprocess.Popen(command)))
    for agent in agents:
        agent.wait()


if __name__ == "__main__":
    main(sys.argv[1])
