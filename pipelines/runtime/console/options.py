"""The typed options of a command. The command line and a workflow's stage both fill them in."""

import argparse
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from pipelines.runtime.console.arguments import BATCH_SIZE

T = TypeVar("T")


def as_list(value: Any) -> list[Any]:
    """Wrap a single value: a list's only item may be given without brackets."""
    return value if isinstance(value, list) else [value]


AS_LIST = BeforeValidator(as_list)
OneOrMore = Annotated[list[T], Field(min_length=1), AS_LIST]


class CommandOptions(BaseModel):
    """Each field has its flag's name. A workflow's cache keys hash those names and compare with the defaults."""

    model_config = ConfigDict(defer_build=True)  # only workflows validate, so help need not wait for a schema

    @classmethod
    def from_arguments(cls, parsed: argparse.Namespace) -> Self:
        """Take over what the parser has already checked. A flag that was left out gets its field's default."""
        given: dict[str, Any] = {key: value for key, value in vars(parsed).items() if value is not None}
        return cls.model_construct(**given)


class ModelOptions(CommandOptions):
    """The options that `arguments.add_model` adds."""

    model: str
    trust_code: bool = False
    storage: str | None = None
    mlflow_uri: str | None = None


class InferenceOptions(ModelOptions):
    """The options that `arguments.add_model` and `arguments.add_inference` add."""

    batch_size: PositiveInt = BATCH_SIZE
    device: str = "auto"
