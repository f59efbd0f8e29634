"""Dotted recipe keys."""

import json
import unicodedata
from typing import Any

from couplformer_settings.keys import CODE_KEYS


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {_usual_key(f"{prefix}{key}"): value}
    return flat


def _usual_key(key: str) -> str:
    """`train.loss.class` is `train.loss`, beside its arguments. Those of `model.name` are the model's."""
    if key.endswith(".class") and key.removesuffix(".class") in CODE_KEYS:
        return key.removesuffix(".class")
    return key.replace(".name.", ".", 1) if key.startswith("model.name.") else key


def unseen_character(text: str) -> str | None:
    """Name the first character that a terminal would not show for what it is, such as a no-break space."""
    found = next((character for character in text if not character.isprintable()), None)
    return found and f"the character U+{ord(found):04X} ({unicodedata.name(found, 'a control character').lower()})"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
