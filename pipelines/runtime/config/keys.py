"""Dotted recipe keys."""

import json
import unicodedata
from typing import Any


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def unseen_character(text: str) -> str | None:
    """Name the first character that a terminal would not show for what it is, such as a no-break space."""
    found = next((character for character in text if not character.isprintable()), None)
    return found and f"the character U+{ord(found):04X} ({unicodedata.name(found, 'a control character').lower()})"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
