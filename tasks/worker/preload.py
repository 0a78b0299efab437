"""Learns which libraries the user's code imports, so that the next trainer starts with them."""

import os
import site
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import import_module

PLACE_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "NODE_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "CUDA_VISIBLE_DEVICES",
)


def libraries(known: Collection[str], entry_module: str | None) -> list[str]:
    """The modules of installed packages that were imported since `known`, in order."""
    folders = tuple(f"{path}/" for path in [*site.getsitepackages(), site.getusersitepackages()])
    users = (entry_module or "").partition(".")[0]  # the user's code may be installed too
    return [
        name
        for name, module in sys.modules.copy().items()
        if name not in known
        and name.partition(".")[0] != users
        and not name.endswith("__main__")
        # Not getattr: a lazy module would import something to answer.
        and str(getattr(module, "__dict__", {}).get("__file__")).startswith(folders)
    ]


def imports(modules: list[str], env: Mapping[str, str]) -> dict[str, str | None] | None:
    """Import the modules in the environment that the trainer had.

    Returns the variables about the trainer's place that the modules read, and so may have frozen,
    or None if this process is no longer safe to fork.
    """
    read, written = set(), set()

    class Watched(os._Environ[str]):
        def __getitem__(self, name: str) -> str:
            read.add(name)
            return super().__getitem__(name)

        def __setitem__(self, name: str, value: str) -> None:
            written.add(name)
            super().__setitem__(name, value)

    # With the second variable, asking whether there is a GPU does not start CUDA.
    borrowed = {**env, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    before, plain = dict(os.environ), type(os.environ)
    os.environ.update(borrowed)
    os.environ.__class__ = Watched
    for module in modules:
        with suppress(Exception, SystemExit):
            import_module(module)
    os.environ.__class__ = plain
    for name in borrowed.keys() - written:
        os.environ.pop(name, None)
        if name in before:
            os.environ[name] = before[name]

    torch = sys.modules.get("torch")
    if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
        return None
    return {name: env.get(name) for name in PLACE_VARIABLES if name in read}
