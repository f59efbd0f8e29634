"""What a command hands back, and where its messages go."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Control characters other than tabs and line ends, and the marks that reverse the direction of text.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class Output:
    value: Any  # printed with --json
    text: str  # printed otherwise
    status: int = 0


def printable(text: str) -> str:
    """Spell out the control characters in users' text, so that it cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def for_terminal(message: str) -> str:
    """Do as `printable` does to a whole message, whose lines and tabs stay as they are."""
    return _STEERING.sub(lambda found: printable(found[0]), message)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def first_names(names: Sequence[str], most: int = 20) -> str:
    """Join the names with commas, and end with "..." if some are left out."""
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def size_text(count: float) -> str:
    unit = min(3, max(0, (int(count).bit_length() - 1) // 10 - 1))
    return f"{count / 1024 ** (unit + 1):.1f} {'KMGT'[unit]}iB"


def route_logs(handler: logging.Handler) -> None:
    for package in ("pipelines", "data_prep", "couplformer"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
