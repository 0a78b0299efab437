"""Ends a trainer as Python would, but without unloading the libraries.

Unloading them is slow and can crash. Exit handlers still run, and open files are still flushed.
"""

import ctypes
import gc
import os
import sys
import threading
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import NoReturn

from relight import bounds, python_internals

_CODE = (ModuleType, FunctionType, BuiltinFunctionType, type)


def flush_files() -> None:
    """Flush all open Python and C files. A thread does it, so that a stuck file cannot hang us."""
    (thread := threading.Thread(target=_flush_files, daemon=True)).start()
    thread.join(bounds.FLUSH_FILES_S)


def _flush_files() -> None:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if python_internals.is_file(kind)}
    for file in (*(each for each in objects if type(each) in kinds), sys.stdout, sys.stderr):
        try:
            file.flush()
        except ValueError:
            pass  # The file is closed or read-only.
        except Exception as error:
            os.write(2, f"relight: {file!r} could not be flushed: {error!r}\n".encode())
    ctypes.CDLL(None).fflush(None)


def exit(code: int, folders: tuple[str, ...]) -> NoReturn:
    """Run the exit handlers, clear the globals of the user's modules in `folders`, and exit.

    Clearing the globals closes the files that they hold. A gzip or zip file is incomplete until it
    is closed.
    """
    python_internals.run_exit_handlers()
    flush_files()
    for name, module in reversed(list(sys.modules.items())):
        names = getattr(module, "__dict__", {})
        if _is_users(name, str(names.get("__file__")), folders):
            # A `__del__` may use functions, modules and earlier globals. So code is kept, and the
            # other globals are cleared newest first.
            for key, kind in reversed([(key, type(value)) for key, value in names.items()]):
                if not (key.startswith("__") or issubclass(kind, _CODE)):
                    names[key] = None
    gc.collect()
    flush_files()
    os._exit(code)


def _is_users(name: str, file: str, folders: tuple[str, ...]) -> bool:
    is_library = "/site-packages/" in file or file.startswith(os.path.dirname(os.__file__))
    return file.startswith(folders) and not is_library and name.partition(".")[0] != "relight"
