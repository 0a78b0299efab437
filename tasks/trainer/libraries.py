"""Notes which installed libraries the user's code imports, so that a worker can preload them."""

import os
import site
import sys

from relight.tasks.protocol.messages import Variables


class ImportRecorder:
    """A finder that finds nothing. It notes which variables the program has set at each import.

    A library may read those as it is imported, so it must see the same ones when it is preloaded.
    """

    def __init__(self) -> None:
        self._folder, self._given = os.getcwd(), dict(os.environ)
        self._environment = _raw_environment().copy()
        self._changes: Variables = {}
        self._imports: dict[str, Variables] = {}
        self._is_over = False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # What is imported after a change of folder is left for each trainer to import.
        self._is_over = self._is_over or not self._is_in_folder()
        if self._is_over:
            return
        if _raw_environment() != self._environment:
            self._environment, now = _raw_environment().copy(), dict(os.environ)
            names = (n for n in now.keys() | self._given.keys() if now.get(n) != self._given.get(n))
            self._changes = {name: now.get(name) for name in names}
        self._imports.pop(name, None)  # it may only have been looked for before
        self._imports[name] = self._changes

    def finish(self, entry_module: str | None) -> dict[str, Variables]:
        """Stop recording, and return the modules of installed packages in the order of import."""
        self._is_over = True
        folders = (*site.getsitepackages(), site.getusersitepackages())
        users = (entry_module or "").partition(".")[0]  # the user's code may be installed too
        return {
            name: changes
            for name, changes in self._imports.copy().items()
            if name.partition(".")[0] != users
            and not name.endswith("__main__")
            and _file_of(name).startswith(tuple(f"{folder}/" for folder in folders))
        }

    def _is_in_folder(self) -> bool:
        try:
            return os.getcwd() == self._folder
        except FileNotFoundError:
            return False


def _file_of(name: str) -> str:
    # This reads `__dict__`, since a lazy module would import something to answer `getattr`.
    return str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))


def _raw_environment() -> dict[bytes, bytes]:
    """Comparing this takes a microsecond, where `os.environ` would decode every variable."""
    return getattr(os.environ, "_data", {})
