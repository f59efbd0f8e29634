"""Reading `key=value` words, and turning dotted keys into a tree."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from couplformer_settings.keys import CODE_KEYS, names_code
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.recipe import TEXT_KEYS
from pipelines.runtime.config.yaml_files import MAX_DEPTH, parse_yaml
from pipelines.runtime.errors import UsageError

PATTERN_KEYS = ("data.include", "data.exclude", "include", "exclude")  # to YAML, `*.png` would be an alias


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Read each value as YAML, except those of names, paths and tags, which stay text."""
    parsed = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UsageError(f"{override!r} is not of the form key=value")
        is_text = _is_text(key) and (text != "null" or key.startswith("mlflow.tags."))
        is_text &= not (_own_key(key) in CODE_KEYS and text.startswith("{"))
        is_one_pattern = _own_key(key) in PATTERN_KEYS and text != "null" and not text.startswith("[")
        parsed[key] = text if is_text or is_one_pattern else parse_yaml(text, override[:80])
    return parsed


def as_override(key: str, value: Any) -> str:
    """Write the word that `parse_overrides` reads as this value."""
    if _is_text(key) and value is not None and not isinstance(value, dict):
        return f"{key}={value}"
    try:
        return f"{key}={json.dumps(value, ensure_ascii=False)}"
    except TypeError:
        raise UsageError(f"{key} must be a number, text, true or false, or a list of those, not {value!r}") from None


def _is_text(key: str) -> bool:
    return key.startswith("mlflow.tags.") or _own_key(key) in {*TEXT_KEYS, "source"}  # `source` is a stage's


def _own_key(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("stages.") else key


def nest(*layers: dict[str, Any]) -> dict[str, Any]:
    """Write the layers' keys, dotted or not, into one new tree. A later value for the same key wins."""
    tree: dict[str, Any] = {}
    for layer in layers:
        # Classes come first, since a new one drops the arguments of the one before it.
        for key, value in sorted(flatten(layer).items(), key=lambda item: not names_code(item[1])):
            _set(tree, key, copy.deepcopy(value))
    return tree


def _set(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".", 2) if key.startswith("mlflow.tags.") else key.split(".")  # a tag may hold dots
    if len(sections) >= MAX_DEPTH:
        raise UsageError(f"the key {key[:40]}... is nested past the limit of {MAX_DEPTH} levels")
    branch = tree
    for depth, section in enumerate(sections, 1):
        if branch.get(section) is None:
            branch[section] = {}
        elif ".".join(sections[:depth]) in CODE_KEYS and isinstance(branch[section], str):
            branch[section] = {"class": branch[section]}
        branch = branch[section]
        if not isinstance(branch, dict):
            raise UsageError(f"cannot set {key}: {section} is a value, not a section")
    before = branch.get(last)
    keeps_arguments = key in CODE_KEYS and isinstance(before, dict) and before.get("class", value) == value
    branch[last] = branch[last] | {"class": value} if keeps_arguments and value else value
