"""What programs can rely on, as JSON. It runs under any release: `python interface.py`."""

import dataclasses
import inspect
import json
from importlib import import_module

import relight
from relight.cli import build_app


def parameters(function):
    """Each with how it is passed, its place if that matters, and its default."""
    return {
        each.name: [
            each.kind.name,
            place if each.kind < each.KEYWORD_ONLY else None,
            None if each.default is each.empty else repr(each.default),
        ]
        for place, each in enumerate(inspect.signature(function).parameters.values())
    }


def members(cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    ours = (base for base in cls.__mro__ if base.__module__.startswith("relight"))
    names = {name for base in ours for name in vars(base)} | {field.name for field in fields}
    names |= {*getattr(cls, "model_fields", ())}
    return sorted(name for name in names if name[0] != "_" and not name.startswith("model_"))


def flags(command):
    arguments = command.assemble_argument_collection()
    return sorted(name for each in arguments for name in each.names if name.startswith("-"))


def describe():
    public = {name: getattr(relight, name) for name in relight.__all__}
    calls = {name: each for name, each in public.items() if inspect.isfunction(each)}
    calls |= {name: public[name].__init__ for name in ("State", "Sampler")}
    for cls in (public[name] for name in ("State", "Sampler", "Checkpoint")):
        methods = inspect.getmembers(cls, inspect.isfunction)
        calls |= {f"{cls.__name__}.{name}": each for name, each in methods if name[0] != "_"}
    flows, app = import_module("relight.flows"), build_app()
    calls |= {f"flows.{name}": getattr(flows, name).fn for name in flows.__all__}
    return {
        "calls": {name: parameters(each) for name, each in calls.items()},
        "classes": {name: members(each) for name, each in public.items() if inspect.isclass(each)},
        "commands": {name: flags(app[name]) for name in app if name[0] != "-"},
        "job": relight.Job(entrypoint="train.py:train").model_dump(mode="json"),
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1, sort_keys=True))
