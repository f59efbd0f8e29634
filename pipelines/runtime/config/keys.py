"""Dotted recipe keys. This needs no torch, so that commands that only read run folders start at once."""

import json
import unicodedata
from typing import Any

# These may change while a run is under way: they alter where and how fast it runs, not what it computes.
OPERATIONAL = (
    "name",
    "storage",
    "ray.",
    "mlflow.",
    "data.loader_workers",
    "data.decode",
    "data.cache_gb",
    "train.micro_batch_size",
    "train.grad_checkpointing",
    "train.backend",
    "train.compile",
    "train.log_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
)
# Keys that a run of an earlier release lacks, with the value that it ran under.
LATER_KEYS: dict[str, Any] = {
    "distill.labels": 1.0,
    "distill.logits": 1.0,
    "distill.features": 0.0,
    "distill.temperature": 1.0,
    "data.draw": None,
    "data.ignore": 255,
    "data.decode": "loader",
    "data.shuffle_window": None,
    "segmentation.head": "light",
    "segmentation.channels": 96,
    "segmentation.min_scale": 0.5,
    "segmentation.max_scale": 2.0,
    "segmentation.tile": 512,
    "train.image_scales": None,
    "mlflow.register": None,
    "ray.hang_minutes": 20.0,
}
LATER_COUPLFORMER_KEYS = {"model.offset_bias": 0, "model.value_conv": 0, "model.attention_init": "small"}


def with_later_keys(recipe: dict[str, Any]) -> dict[str, Any]:
    """Complete a run's stored, flat recipe, so that it compares equal with a new run of the same recipe."""
    is_ours = str(recipe.get("model.name")).startswith("couplformer_")
    return LATER_KEYS | (LATER_COUPLFORMER_KEYS if is_ours else {}) | recipe


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def is_operational(key: str) -> bool:
    return any(key.startswith(known) if known.endswith(".") else key == known for known in OPERATIONAL)


def unseen_character(text: str) -> str | None:
    """Name the first character that a terminal would not show for what it is, such as a no-break space."""
    found = next((character for character in text if not character.isprintable()), None)
    return found and f"the character U+{ord(found):04X} ({unicodedata.name(found, 'a control character').lower()})"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
