"""The `relight` command. Each command imports what it needs itself, so that `--help` is quick.

This file registers the `commands`, and maps errors to an `exit_code`. The commands share `options`,
find the storage through `location`, and print through the `views`. `torchrun` parses the arguments
of `launch`, and `detaching` lets a run outlive its terminal.
"""

import io
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata

from cyclopts import App, CycloptsError, Group, Parameter

from relight.cli.commands import checking, comparing, deploying, doctor, managing, reading, training
from relight.cli.exit_code import ExitCode
from relight.cli.views.terminal import discard_output, harmless
from relight.errors import Refused, RelightError

COMMANDS: dict[str, Sequence[Callable[..., object]]] = {
    "Train": (
        training.run,
        training.launch,
        training.resume,
        training.sweep,
        deploying.submit,
        deploying.serve,
        checking.check,
        doctor.doctor,
        training.demo,
    ),
    "Look": (reading.ls, reading.show, reading.logs, reading.stacks, reading.verify),
    "Compare": (comparing.metrics, comparing.compare, comparing.report),
    "Manage": (
        managing.cancel,
        managing.drain,
        managing.promote,
        managing.fetch,
        managing.export,
        managing.delete,
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if words[:1] == ["launch"] and words[1:2] not in (["--help"], ["-h"]):
            # Bypass cyclopts, which would interpret a `--help` or `--` meant for the script.
            return training.launch(*words[1:])
        return int(build_app()(words) or ExitCode.OK)
    except CycloptsError as error:
        command = " ".join(["relight", *(error.command_chain or ()), "--help"])
        return _fail(f"{error}\nSee `{command}`.", ExitCode.REFUSED)
    except RelightError as error:
        return _fail(str(error), ExitCode.REFUSED if isinstance(error, Refused) else ExitCode.ERROR)
    except KeyboardInterrupt:
        return ExitCode.ABORTED
    except BrokenPipeError:
        discard_output()
        return ExitCode.BROKEN_PIPE
    except Exception:
        return _fail(f"this is a bug in relight.\n{traceback.format_exc()}", ExitCode.CRASHED)


def build_app() -> App:
    app = App(
        name="relight",
        help="Keep a distributed training run going through crashes, evictions and restarts.",
        help_format="plaintext",
        version=lambda: metadata.version("relight"),
        default_parameter=Parameter(negative=(), json_list=False, json_dict=False),
        result_action="return_value",
        exit_on_error=False,
        print_error=False,
        suppress_keyboard_interrupt=False,
    )
    for position, (title, commands) in enumerate(COMMANDS.items()):
        group = Group(title, sort_key=position)
        for order, command in enumerate(commands):
            app.command(command, group=group, sort_key=order)
    app["--help"].group = app["--version"].group = Group("Options", sort_key=len(COMMANDS))
    return app


def _fail(message: str, code: ExitCode) -> ExitCode:
    print(f"relight: {harmless(message)}", file=sys.stderr)
    return code
