"""Puts the stand-in for Ray into each process that a test marked `no_ray` starts."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

from relight.integrations.imports import when_imported


def install(*_):
    from tests.plain import without_ray

    head, node_env = json.loads(Path(os.environ["RELIGHT_TEST_NODE"]).read_text())
    without_ray.install(SimpleNamespace(setattr=setattr), head, node_env)


for module in ("starting.launch", "training", "recovery"):
    when_imported(f"relight.flows.{module}", install)
