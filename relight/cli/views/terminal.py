"""Prints to the terminal, for every command and view.

Text from users and from storage is shown literally, and never read as markup or escape codes.
"""

import os
import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mKA]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Terminal(Console):
    """Prints to stdout. If the reader goes away, as `head` does, the command goes on in silence."""

    def __init__(self) -> None:
        # Soft wrapping leaves commands and ids in one piece, to be copied.
        super().__init__(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        discard_output()

    def lines(self, lines: Iterable[Text]) -> None:
        self.print(Text("\n").join(lines))


def harmless(words: str) -> str:
    """Remove colour codes from the text, and spell out its other control characters."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", words))


def text(words: object, style: str = "") -> Text:
    return Text(harmless(str(words)), style)


def columns(rows: Sequence[Sequence[Text | str]], indent: int = 0) -> list[Text]:
    """Return the rows with their cells lined up. Unlike rich's tables, this never cuts a cell."""
    cells = [[cell if isinstance(cell, Text) else text(cell) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        line = Text(" " * indent)
        for cell, width in zip(row, widths, strict=True):
            line.append_text(cell).append(" " * (width - cell.cell_len + 2))
        line.rstrip()
        lines.append(line)
    return lines


def discard_output() -> None:
    """Discard further output, so that Python's last flush does not complain of a closed pipe."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
