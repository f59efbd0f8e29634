"""The names of the scores that belong to one class."""

import re
from collections.abc import Sequence

NAMED_CLASSES = 20  # up to here, each class has metrics of its own


def metric_names(classes: Sequence[str]) -> list[str]:
    """Spell the classes with the few signs that trackers allow. If two would be alike, all get their label's number."""
    if len(classes) > NAMED_CLASSES:
        return []
    names = [re.sub(r"[^\w-]", "_", name)[:100] or "_" for name in classes]
    is_unique = len({name.lower() for name in names}) == len(names)
    return names if is_unique else [f"{label}_{name}" for label, name in enumerate(names)]
