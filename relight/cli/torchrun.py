"""Turns torchrun's command line into a job, for `relight launch`.

Each of torchrun's flags is honoured, ignored as needless, or refused. `OWN` has relight's flags.
"""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relight.errors import JobError, Refused
from relight.job import devices
from relight.job.model import Job, changed, default_storage, parse_job
from relight.job.reference import Kind, Reference
from relight.wording import did_you_mean

OWN = ("run-id", "storage", "storage-option", "cluster", "set", "restart-args")
HONOURED = (
    *("nnodes", "nproc-per-node", "max-restarts", "master-addr", "master-port"),
    *("module", "no-python", "run-path", "role"),
)
HONOURED_ON_THE_TERMINAL = ("local-ranks-filter",)
NEEDLESS = (
    *("standalone", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"),
    *("local-addr", "node-rank", "monitor-interval", "start-method", "tee"),
)
_LOGS = "every rank's output is kept with the run, for `relight logs`"
REFUSED = {
    "log-dir": (None, _LOGS),
    "redirects": ("0", _LOGS),
    "logs-specs": ("default", _LOGS),
    "duplicate-stdout-filters": ("", _LOGS),
    "duplicate-stderr-filters": ("", _LOGS),
    "event-log-handler": ("null", "a job's `callbacks` are told of each event"),
    "numa-binding": (None, "workers are not bound to cores"),
    "virtual-local-rank": (None, "each rank sees all GPUs of its node's workers"),
    "signals-to-handle": ("SIGTERM,SIGINT,SIGHUP,SIGQUIT", "signals are not passed on to ranks"),
    "shutdown-timeout": (None, "a script has 5 s after SIGTERM"),
}
"""Maps each refused flag to the one value that is accepted, and to what relight does instead."""
FLAGS = (*HONOURED, *HONOURED_ON_THE_TERMINAL, *NEEDLESS, *REFUSED, *OWN)
SWITCHES = ("standalone", "module", "no-python", "run-path", "virtual-local-rank")
SHORT = {"m": "module", "r": "redirects", "t": "tee"}


@dataclass(frozen=True)
class Command:
    flags: Mapping[str, list[str]]
    """Every value of each flag that was given, by its long name."""
    target: str
    args: Sequence[str] = field(default_factory=list)

    def value(self, flag: str) -> str | None:
        return self.flags[flag][-1] if flag in self.flags else None

    @property
    def needless(self) -> list[str]:
        return [f"--{flag}" for flag in self.flags if flag in NEEDLESS]


def parse(words: Sequence[str]) -> Command:
    """Parse torchrun's flags, which end at the script's name. PET_* variables supply defaults."""
    flags, rest = dict[str, list[str]](), list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        flag, value = _flag(word)
        if flag in SWITCHES:
            if value is not None:
                raise Refused(f"--{flag} takes no value: write it alone.")
        elif value is None:
            if not rest:
                raise Refused(f"--{flag} needs a value.")
            value = rest.pop(0)
        flags.setdefault(flag, []).append("1" if value is None else value)
    if not rest:
        raise Refused("There is nothing to launch. Name a script, or a module after -m.")
    for flag in (flag for flag in FLAGS if flag not in OWN):
        value = os.environ.get(f"PET_{flag.upper().replace('-', '_')}")
        if value is not None and not (flag in SWITCHES and value == "0"):
            flags.setdefault(flag, [value])
    target, *args = rest
    return Command(flags, target, args[1:] if args[:1] == ["--"] else args)


def job_of(command: Command, overrides: Sequence[str]) -> Job:
    _refuse_what_cannot_be_honoured(command)
    fields: dict[str, Any] = {
        "entrypoint": str(Reference(command.target, _kind(command))),
        "args": list(command.args),
        "working_dir": str(Path.cwd()),
        "storage": default_storage(),
        "workers": {"per_node": command.value("nproc-per-node") or 1},
        "env": _master(command),
    }
    _check(fields | {"entrypoint": "any.py"}, "--nproc-per-node", command)
    fields["workers"]["nodes"] = command.value("nnodes") or 1
    _check(fields | {"entrypoint": "any.py"}, "--nnodes", command)
    if restarts := command.value("max-restarts"):
        fields["failure"] = {"max_failures": restarts, "max_failures_without_progress": None}
        _check(fields | {"entrypoint": "any.py"}, "--max-restarts", command)
    if role := command.value("role"):
        fields["env"]["ROLE_NAME"] = role
    try:
        fields["restart_args"] = shlex.split(" ".join(command.flags.get("restart-args", ())))
    except ValueError as error:
        raise Refused(f"--restart-args cannot be split as a shell would: {error}.") from None

    job = parse_job(fields)
    fields, per_node = job.model_dump(), job.workers.per_node or 1
    if command.value("nproc-per-node") != "cpu" and (gpus := devices.gpus()):
        sharing = math.ceil(per_node / gpus)
        fields["resources"]["GPU"] = 1000 // sharing / 1000  # Round down, so that all fit.
    is_local = changed(fields, overrides).cluster == "local"
    if is_local and per_node == 1:  # torchrun lets a single process use every core.
        fields["resources"]["CPU"] = devices.cores()
    if is_local and job.workers.min > per_node:
        raise Refused(
            f"--nnodes {command.value('nnodes')} needs a Ray cluster. Join the nodes to one with "
            "`ray start`, and run this command once, on one of them, with --cluster auto. "
            "In a Slurm job, use --cluster slurm."
        )
    return changed(fields, overrides)


def shown_local_ranks(command: Command) -> set[int] | None:
    if not (listed := command.value("local-ranks-filter")):
        return None
    if not all(rank.strip().isdecimal() for rank in listed.split(",")):
        raise Refused(f"--local-ranks-filter takes numbers, such as 0,1, and not {listed!r}.")
    return set(map(int, listed.split(",")))


def _flag(word: str) -> tuple[str, str | None]:
    """Return the flag's long name, and its value if the same word holds it, as in `--nnodes=2`."""
    if not word.startswith("--"):
        if word[1:2] not in SHORT:
            raise Refused(f"torchrun has no flag {word}. Put a script's flags after its name.")
        return SHORT[word[1]], word[2:].removeprefix("=") or None
    written, equals, value = word.partition("=")
    name = written[2:].replace("_", "-")
    meant = [name] if name in FLAGS else [flag for flag in FLAGS if flag.startswith(name)]
    if len(meant) > 1:
        raise Refused(f"{written} could be --{' or --'.join(meant)}. Write it out.")
    if not meant:
        hint = did_you_mean(f"--{name}", (f"--{flag}" for flag in FLAGS))
        hint = hint or " Put a script's flags after its name."
        raise Refused(f"torchrun has no flag {written}.{hint}")
    return meant[0], value if equals else None


def _master(command: Command) -> dict[str, str]:
    """Return MASTER_PORT and MASTER_ADDR, if the command fixes the port of the rendezvous."""
    address, port = command.value("master-addr"), command.value("master-port")
    if port is None:
        return {}
    if not (port.isdecimal() and int(port) < 65536):
        raise Refused(f"--master-port takes a port's number, such as 29500, and not {port!r}.")
    return {"MASTER_PORT": port} | ({"MASTER_ADDR": address} if address else {})


def _kind(command: Command) -> Kind:
    if "run-path" in command.flags:
        return "script"
    if {"module", "no-python"} <= command.flags.keys():
        raise Refused("-m runs a Python module, and --no-python another program. Choose one.")
    if "module" in command.flags:
        return "module"
    return "program" if "no-python" in command.flags else "script"


def _refuse_what_cannot_be_honoured(command: Command) -> None:
    for flag, (harmless, instead) in REFUSED.items():
        if command.value(flag) not in (None, harmless):
            raise Refused(f"--{flag} cannot be honoured: under relight, {instead}. Leave it out.")
    if command.value("node-rank") not in (None, "0"):
        raise Refused(
            f"--node-rank {command.value('node-rank')} cannot be honoured: one command starts the "
            "ranks on every node. Run it once, with --cluster auto, and not on each node."
        )


def _check(fields: Mapping[str, Any], flag: str, command: Command) -> None:
    """Check a flag's value here, so that an error names the flag and not only the job's field."""
    try:
        parse_job(fields)
    except JobError as error:
        raise Refused(f"{flag} {command.value(flag[2:])} cannot be used: {error}") from None
