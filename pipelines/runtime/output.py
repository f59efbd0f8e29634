"""What a command hands back."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Output:
    value: Any  # printed with --json
    text: str  # printed otherwise
    status: int = 0


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
