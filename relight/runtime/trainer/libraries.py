"""Records which installed libraries the user's code imports, so that a worker can preload them.

The `profiler` starts the recording, and sends the result to the worker (`worker/preloading.py`).
"""

import ast
import functools
import inspect
import linecache
import math
import os
import re
import site
import sys
from collections.abc import Iterator
from typing import Any

from relight.job.reference import Reference
from relight.python_internals import raw_environment
from relight.runtime.protocol.messages import Imports, Variables

SETS_VARIABLE = re.compile(r"environ(\[[^]]*\]\s*=[^=]|\.update|\.setdefault|\s*\|=)|putenv")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class ImportRecorder:
    """An import hook that only records each import, with the environment variables set by then.

    A preloaded library is imported before any of the user's code has run. So recording stops where
    that could make a difference: when the working directory changes, or when a script has done more
    than import modules and set environment variables. The script may then have patched or
    configured something that the next library depends on.
    """

    def __init__(self, entry: Reference) -> None:
        self._entry, self._folder, self._given = entry, os.getcwd(), dict(os.environ)
        folders = (*site.getsitepackages(), site.getusersitepackages())
        self._installed = tuple(f"{folder}/" for folder in folders)
        self._environment = raw_environment().copy()
        self._changes: Variables = {}
        self._imports: dict[str, Variables] = {}
        self._helpers: set[str] = set()
        """The files of the user's own modules that have been imported."""
        self._is_over = False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._is_over = self._is_over or self._has_changed_directory() or self._script_has_acted()
        if self._is_over:
            return
        if raw_environment() != self._environment:
            self._environment, now = raw_environment().copy(), dict(os.environ)
            names = (n for n in now.keys() | self._given.keys() if now.get(n) != self._given.get(n))
            self._changes = {name: now.get(name) for name in names}
        self._imports.pop(name, None)  # An earlier lookup may not have led to an import.
        self._imports[name] = self._changes

    def finish(self) -> Imports:
        """Stop recording, and list the modules of installed packages in the order of import."""
        self._is_over = True
        # The user's own package may be installed too, and must not be preloaded.
        users = "" if self._entry.file else self._entry.source.partition(".")[0]
        modules = {
            name: changes
            for name, changes in self._imports.copy().items()
            if name.partition(".")[0] != users
            and not name.endswith("__main__")
            and str(_globals_of(name).get("__file__")).startswith(self._installed)
        }
        own = filter(self._is_users, map(_globals_of, list(sys.modules)))
        sources = ("".join(linecache.getlines(names["__file__"])) for names in own)
        return Imports(modules, sets_variables=any(map(SETS_VARIABLE.search, sources)))

    def _has_changed_directory(self) -> bool:
        try:
            return os.getcwd() != self._folder
        except FileNotFoundError:
            return True

    def _script_has_acted(self) -> bool:
        """Return whether a script, or a module of the user's, has reached its first side effect."""
        if self._entry.function:
            return False
        if self._is_users(latest := _globals_of(next(reversed(self._imports), ""))):
            self._helpers.add(latest["__file__"])
        reached = dict.fromkeys(self._helpers, sys.maxsize)
        frame = inspect.currentframe()
        while frame and frame.f_back:
            if self._is_users((frame := frame.f_back).f_globals):
                if frame.f_code.co_name != "<module>":
                    return True
                reached[frame.f_globals["__file__"]] = frame.f_lineno
        return any(line >= _first_action(file) for file, line in reached.items())

    def _is_users(self, names: dict[str, Any]) -> bool:
        file, package = names.get("__file__"), str(names.get("__package__")).partition(".")[0]
        if not isinstance(file, str) or package == "relight":
            return False
        is_library = file.startswith((*self._installed, os.path.dirname(os.__file__)))
        return not is_library or names.get("__name__") == "__main__"


@functools.cache
def _first_action(file: str) -> float:
    """Return the first line at which a module makes a call, or assigns to an attribute or item.

    Uses of `os.environ` do not count, and neither do the bodies of functions and classes.
    """
    try:
        return min(_actions(ast.parse("".join(linecache.getlines(file)))), default=math.inf)
    except (SyntaxError, ValueError, RecursionError):  # such as a compiled extension
        return 0


def _actions(node: ast.AST) -> Iterator[int]:
    for child in ast.iter_child_nodes(node):
        is_store = isinstance(child, ast.Attribute | ast.Subscript) and type(child.ctx) is ast.Store
        if isinstance(child, ast.expr) and (is_store or isinstance(child, ast.Call)):
            if not ast.unparse(child).startswith("os.environ"):
                yield child.lineno
        elif not isinstance(child, _DEFINITIONS):
            yield from _actions(child)


def _globals_of(name: str) -> dict[str, Any]:
    # This reads `__dict__`, since a lazy module would import something to answer `getattr`.
    return getattr(sys.modules.get(name), "__dict__", {})
