"""The `relight` command, with neither Ray nor Prefect: `command.py HEAD NODE_ENV WORDS...`."""

import json
import sys

import pytest

from relight.cli import main
from tests.plain import without_prefect, without_ray

if __name__ == "__main__":
    head, node_env, *words = sys.argv[1:]
    without_ray.install(patch := pytest.MonkeyPatch(), head, json.loads(node_env))
    without_prefect.install(patch)
    sys.exit(main(words))
