"""How a recipe key is declared. Its field is the only place that names it, apart from the code that uses it.

Overrides, run names, the check of a continued run, the spelling help and docs/reference/keys.md all read the fields.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

CLASSIFICATION = "classification"
MULTILABEL = "multilabel"
DETECTION = "detection"
SEGMENTATION = "segmentation"
WHOLE_IMAGE = "whole-image"  # the family of all tasks with one answer for an image, a user's own included


# These also take the user's own code: `package.module:Name`, or `{class: package.module:Name, argument: value}`.
CODE_KEYS = ("model.name", "model.attention", "augment.custom", "train.loss", "train.optimizer")


def names_code(value: Any) -> bool:
    name = value.get("class") if isinstance(value, dict) else value
    return isinstance(name, str) and re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def code_or(*built_in: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if value is None or value in built_in or names_code(value):
            return value
        forms = "package.module:Name or {class: package.module:Name, argument: value}"
        raise ValueError(f"should be {', '.join([*built_in, forms])}")

    return AfterValidator(check)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Traits:
    operational: bool = False  # it changes where or how fast a run goes, and not what the run computes
    tasks: tuple[str, ...] = ()  # the tasks, or families of tasks, that take it; empty if all do
    unset: str | None = None  # what a default of None stands for

    def applies_to(self, *names: str | None) -> bool:
        return not self.tasks or any(name in self.tasks for name in names)


def key(
    default: Any,
    meaning: str,
    *,
    operational: bool = False,
    tasks: tuple[str, ...] = (),
    unset: str | None = None,
    **limits: Any,
) -> Any:
    """Declare a key, or a section whose keys then share its traits. `limits` are pydantic's, such as `ge=1`."""
    field = Field(default, description=meaning, **limits)
    field.metadata.append(Traits(operational, tasks, unset))
    return field


def declared_keys(
    schema: type[BaseModel], prefix: str = "", section: Traits | None = None
) -> Iterator[tuple[str, FieldInfo, Traits]]:
    """List a schema's dotted keys. A section comes just before its own keys."""
    for name, field in schema.model_fields.items():
        traits = next((item for item in field.metadata if isinstance(item, Traits)), Traits())
        if section:
            operational = traits.operational or section.operational
            traits = replace(traits, operational=operational, tasks=traits.tasks or section.tasks)
        yield prefix + name, field, traits
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from declared_keys(field.annotation, f"{prefix}{name}.", traits)
