from dataclasses import dataclass

import pytest

from relight.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def relight(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("RELIGHT_STORAGE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return run
