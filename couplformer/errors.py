"""The error that a caller can fix."""

import difflib
from collections.abc import Iterable


class CouplformerError(ValueError):
    """A wrong argument or an unusable saved model. The message names the cause."""


class NotFiniteError(CouplformerError):
    """A model's outputs hold NaN or infinity, from which any answer would be made up."""

    def __str__(self) -> str:
        return "the model's outputs are not finite; if its training diverged, repeat that with a lower train.lr"


class TooLargeError(CouplformerError):
    """One image is past a limit of the model, which can still answer for others."""


def nearest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that suggests the closest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise CouplformerError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
