"""`key=value` words, and a tree with them set."""

import copy
from collections.abc import Sequence
from typing import Any

from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.yaml_files import parse_yaml
from pipelines.runtime.errors import UsageError

TEXT_KEYS = (
    "name",
    "storage",
    "source",
    "data.path",
    "model.name",
    "model.init",
    "ray.address",
    "mlflow.uri",
    "mlflow.experiment",
)


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    parsed = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UsageError(f"{override!r} is not of the form key=value")
        is_text = key.startswith("mlflow.tags.") or (_own_key(key) in TEXT_KEYS and text != "null")
        parsed[key] = text if is_text else parse_yaml(text, override)
    return parsed


def _own_key(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("stages.") else key


def overridden(tree: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A copy of `tree` with dotted keys set. A mapping is merged into its section."""
    tree = copy.deepcopy(tree)
    for key, value in flatten(overrides).items():
        *sections, last = key.split(".", 2 if key.startswith("mlflow.tags.") else -1)
        branch = tree
        for section in sections:
            if branch.get(section) is None:
                branch[section] = {}
            if not isinstance(branch := branch[section], dict):
                raise UsageError(f"cannot set {key}: {section} is a value, not a section")
        branch[last] = value
    return tree
