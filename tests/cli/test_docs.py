import re
from pathlib import Path

import pytest

from relight.cli import COMMANDS
from relight.job.check import check_job
from relight.job.model import Job, load_job
from relight.job.reading import field_places

ROOT = Path(__file__).parents[2]
NAMES = [command.__name__ for commands in COMMANDS.values() for command in commands]


@pytest.mark.parametrize("name", NAMES)
def test_every_command_and_flag_is_documented(relight, name):
    page = (ROOT / "docs/cli.md").read_text()
    flags = set(re.findall(r"--[a-z-]+", relight(name, "--help").out))
    assert f"`relight {name}" in page
    assert flags - set(re.findall(r"--[a-z-]+", page)) == set()


def test_the_documented_fields_are_the_jobs():
    page = (ROOT / "docs/job.md").read_text().partition("## How a file is read")[0]
    documented = re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)
    assert sorted(documented) == sorted(".".join(place) for place in field_places(Job))


def test_the_documented_job_loads(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/job.md").read_text(), re.DOTALL)
    (tmp_path / "job.yaml").write_text(example[1])
    assert load_job(str(tmp_path / "job.yaml")).config == {"lr": 0.001, "steps": 10_000}


@pytest.mark.parametrize("name", ["digits", "growing"])
def test_an_examples_job_is_sound(name):
    job = load_job(str(ROOT / f"relight/examples/{name}.yaml"))
    check_job(job)
    assert job.name == name
