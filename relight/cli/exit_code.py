"""The exit codes of the `relight` command."""

from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    ERROR = 1
    REFUSED = 2
    CRASHED = 3
    ABORTED = 130
    BROKEN_PIPE = 141

    @classmethod
    def of(cls, status: str) -> "ExitCode":
        """Return the exit code for a run that has ended with this status."""
        codes = {"FINISHED": cls.OK, "ERRORED": cls.ERROR, "ABORTED": cls.ABORTED}
        return codes.get(status, cls.CRASHED)
