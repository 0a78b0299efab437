"""Imports the user's code."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from relight.schema.reference import Reference


def load(text: str, working_dir: str) -> Callable[..., Any]:
    """The function that `FILE:FUNC` or `MODULE:FUNC` names."""
    reference = Reference.parse(text)
    assert reference.function, "a script is run, not loaded"
    put_on_path(reference, working_dir)
    if reference.file:
        module = _import_file(reference.file, Path(working_dir))
    else:
        module = importlib.import_module(reference.source)
    function: object = functools.reduce(getattr, reference.function.split("."), module)
    if not callable(function):
        raise TypeError(f"{text} is a {type(function).__name__}, not a function")
    return function


def put_on_path(reference: Reference, working_dir: str) -> None:
    """As `python FILE` would, so that the file's neighbours can be imported."""
    for folder in (working_dir, *([str(reference.file.parent)] if reference.file else [])):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    importlib.invalidate_caches()


def _import_file(file: Path, working_dir: Path) -> ModuleType:
    # Under its natural name, so that relative imports work and its classes can be pickled.
    in_package = (file.parent / "__init__.py").exists() and working_dir in file.parent.parents
    parts = file.relative_to(working_dir).with_suffix("").parts if in_package else [file.stem]
    if all(part.isidentifier() for part in parts) and _origin(name := ".".join(parts)) == file:
        return importlib.import_module(name)
    # The natural name is no name, or belongs to another module.
    name = f"_relight_{zlib.crc32(bytes(file)):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None
