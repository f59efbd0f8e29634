"""What a command hands back."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Output:
    value: Any  # printed with --json
    text: str  # printed otherwise
    status: int = 0


def score_line(scores: dict[str, Any]) -> str | None:
    """None if nothing was scored."""
    if "top1" in scores:
        return "Top-1 {top1:.2f}%, top-5 {top5:.2f}% on {count} images ({split})".format(**scores)
    kinds = [kind for kind in ("box", "mask") if f"{kind}_ap" in scores]
    parts = [f"{kind} AP {scores[f'{kind}_ap']:.3f} (AP50 {scores[f'{kind}_ap50']:.3f})" for kind in kinds]
    return f"B{', '.join(parts)[1:]} on {scores['count']} images ({scores['split']})" if parts else None


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
