"""Computes the key of a call to a `relight.cached` function, the same in every rank and attempt.

A function's name is not enough, since all lambdas in a function have the same name. So the key
covers the function's code and the values that it reads: its defaults, its closure and its module's
globals. Partials, bound methods and callable objects are pickled, which reaches their functions and
their data.
"""

import dis
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from relight.training.session import Context
from relight.training.state.fingerprints import fingerprint


class NotKept(Exception):
    """A call's result cannot be cached. The message says why."""


class Keys:
    def __init__(self) -> None:
        self._seen: dict[FunctionType, int] = {}
        """The functions already hashed for the current key. This ends recursion among them."""
        self._unpicklable: dict[tuple[object, str], object] = {}
        """The variables that could not be pickled, such as a lock or a client."""
        self._lock = threading.RLock()

    def key(self, name: str, inputs: Mapping[str, Any]) -> str:
        """Return the call's key. All keys for one `name` share their first eight characters."""
        with self._lock:
            try:
                hashes = [self._hash(*item) for item in inputs.items()]
            finally:
                self._seen.clear()
        return f"{fingerprint(name) >> 32:08x}-{fingerprint([name, *hashes]):016x}"

    def _hash(self, name: str, value: Any) -> tuple[str, int]:
        try:
            return name, fingerprint(value, stand_in=self._stand_in)
        except NotKept:
            raise
        except Exception as error:
            raise NotKept(
                f"its input {name!r} cannot be pickled, to tell calls apart: {error}"
            ) from None

    def _hash_if_possible(self, reader: object, name: str, value: Any) -> object:
        """Hash a variable. If it cannot be pickled, skip it as long as it stays the same object."""
        try:
            return self._hash(name, value)
        except NotKept:
            if self._unpicklable.setdefault((reader, name), value) is not value:
                raise
            return name

    def _stand_in(self, value: Any) -> Any:
        """Return what to hash in place of the value, or None to hash the value's own pickle."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is FunctionType:
            return self._of_function(value)
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind is CodeType:
            return value.co_code, value.co_consts, value.co_names
        if kind is frozenset:
            return sorted(map(repr, value))
        if kind is Context:
            return astuple(replace(value, attempt=0))
        if issubclass(kind, ModuleType):
            return value.__name__
        if numpy and kind in (numpy.ndarray, numpy.memmap) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, _of_array(value)
        return None

    def _of_function(self, function: FunctionType) -> Any:
        if function in self._seen:
            return self._seen[function]
        self._seen[function] = len(self._seen)
        code, closure = function.__code__, _closure(function)
        identity = function.__module__, function.__qualname__, code
        is_users = not _is_library(function.__globals__.get("__name__"), code.co_filename)
        positional = code.co_varnames[: code.co_argcount]
        others = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        others |= function.__kwdefaults__ or {}
        if is_users:
            others |= dict(_globals_read(code, function.__globals__))
        # A library's or a decorator's closure may hold locks and the like, which cannot be pickled.
        if not is_users or hasattr(function, "__wrapped__"):
            others, closure = {**others, **closure}, {}
        return (
            identity,
            [self._hash(*item) for item in closure.items()],
            [self._hash_if_possible(identity, *item) for item in others.items()],
        )


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


def _globals_read(code: CodeType, variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each global that this code, or code nested in it, reads.

    Attribute access is followed. If the code reads `config.split`, that value counts even if
    `config` is a class or a module, and the other attributes of `config` do not.
    """
    name, value = None, None
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if name and operation in ("LOAD_ATTR", "LOAD_METHOD") and not _is_library_module(value):
            with suppress(Exception):
                name, value = f"{name}.{argument}", getattr(value, argument)
                continue
        if name:
            yield name, value
        is_variable = operation in ("LOAD_GLOBAL", "LOAD_NAME") and argument in variables
        name, value = (argument, variables[argument]) if is_variable else (None, None)
        if isinstance(argument, CodeType):
            yield from _globals_read(argument, variables)


def _is_library_module(value: object) -> bool:
    if not isinstance(value, ModuleType):
        return False
    return _is_library(value.__name__, vars(value).get("__file__") or "<frozen built-in>")


def _is_library(module: object, file: str) -> bool:
    is_standard = file.startswith((os.path.dirname(os.__file__), "<frozen "))
    return is_standard or str(module).partition(".")[0] == "relight" or "-packages/" in file


def _of_array(array: Any) -> Any:
    """Hash an array's bytes, or identify a read-only memmap by its file, offset and strides."""
    if getattr(array, "mode", None) != "r" or not array.filename:
        return xxhash.xxh3_64_intdigest(array.ravel().view("uint8").data)
    mapping = array
    while hasattr(mapping.base, "ctypes"):
        mapping = mapping.base
    start = array.offset + array.ctypes.data - mapping.ctypes.data
    return str(array.filename), start, array.strides
