"""What Python does at its exit, less the slow and crash-prone unloading of every library."""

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
    """Write out what Python's and C's open files have buffered, unless one of them is stuck."""
    (thread := threading.Thread(target=_flush_files, daemon=True)).start()
    thread.join(bounds.FLUSH_FILES_S)


def _flush_files() -> None:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if python_internals.is_file(kind)}
    for file in (*(each for each in objects if type(each) in kinds), sys.stdout, sys.stderr):
        try:
            file.flush()
        except ValueError:
            pass  # it is closed, or only for reading
        except Exception as error:
            os.write(2, f"relight: {file!r} could not be flushed: {error!r}\n".encode())
    ctypes.CDLL(None).fflush(None)


def exit(code: int, folders: tuple[str, ...]) -> NoReturn:
    """Run the exit handlers, and let go of what the user's modules in these folders hold.

    That finishes the files which only closing makes whole, such as a gzip or a zip.
    """
    python_internals.run_exit_handlers()
    flush_files()
    for name, module in reversed(list(sys.modules.items())):
        names = getattr(module, "__dict__", {})
        if _is_users(name, str(names.get("__file__")), folders):
            # Code stays, and the newest go first, as a `__del__` may use what came before it.
            for key, kind in reversed([(key, type(value)) for key, value in names.items()]):
                if not (key.startswith("__") or issubclass(kind, _CODE)):
                    names[key] = None
    gc.collect()
    flush_files()
    os._exit(code)


def _is_users(name: str, file: str, folders: tuple[str, ...]) -> bool:
    is_library = "/site-packages/" in file or file.startswith(os.path.dirname(os.__file__))
    return file.startswith(folders) and not is_library and name.partition(".")[0] != "relight"
