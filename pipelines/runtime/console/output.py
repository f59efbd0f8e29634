"""What a command hands back, and where its messages go."""

import logging
from dataclasses import dataclass
from typing import Any

CLASSIFIER_SCORES = {
    "top1": "Top-1 {:.2f}%",
    "top5": "top-5 {:.2f}%",
    "macro_f1": "macro-F1 {:.3f}",
    "pr_auc": "PR-AUC {:.3f}",
}


@dataclass(frozen=True)
class Output:
    value: Any  # printed with --json
    text: str  # printed otherwise
    status: int = 0


def score_line(scores: dict[str, Any]) -> str | None:
    """None if nothing was scored."""
    if "top1" in scores:
        parts = [form.format(scores[key]) for key, form in CLASSIFIER_SCORES.items() if key in scores]
        threshold = f", at threshold {scores['threshold']:.4g}" if "threshold" in scores else ""
        return f"{', '.join(parts)} on {scores['count']} images ({scores['split']}){threshold}"
    kinds = [kind for kind in ("box", "mask") if f"{kind}_ap" in scores]
    parts = [f"{kind} AP {scores[f'{kind}_ap']:.3f} (AP50 {scores[f'{kind}_ap50']:.3f})" for kind in kinds]
    return f"B{', '.join(parts)[1:]} on {scores['count']} images ({scores['split']})" if parts else None


def printable(text: str) -> str:
    """Spell out the control characters in users' text, so that it cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def size_text(count: float) -> str:
    unit = min(3, max(0, (int(count).bit_length() - 1) // 10 - 1))
    return f"{count / 1024 ** (unit + 1):.1f} {'KMGT'[unit]}iB"


def route_logs(handler: logging.Handler) -> None:
    for package in ("pipelines", "data_prep", "couplformer"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
