"""The tasks that this process knows, by name. A stored name is only ever looked up here, and never imported."""

import pkgutil
from typing import TYPE_CHECKING

from couplformer.errors import CouplformerError

if TYPE_CHECKING:
    from couplformer.tasks.definition import TaskDefinition

# Each is imported when it is first asked for, since some need more than PyTorch.
BUILT_IN = {
    "classification": "couplformer.tasks.classification:DEFINITION",
    "multilabel": "couplformer.tasks.multilabel:DEFINITION",
    "detection": "couplformer.tasks.detection:DEFINITION",
    "segmentation": "couplformer.tasks.segmentation:DEFINITION",
}
DEFINITIONS: dict[str, "TaskDefinition"] = {}


def register(definition: "TaskDefinition") -> None:
    DEFINITIONS[definition.name] = definition


def definition_named(name: str) -> "TaskDefinition":
    if name in DEFINITIONS:
        return DEFINITIONS[name]
    if name not in BUILT_IN:
        raise CouplformerError(f"this version has no task {name!r}; it has {', '.join(BUILT_IN | DEFINITIONS)}")
    return pkgutil.resolve_name(BUILT_IN[name])
