"""The typed options of a command. The command line, `pipelines.api` and a workflow's stage all fill them in.

A field is its option's only declaration: `batch_size: PositiveInt = flag(64, "images at a time")` makes `--batch-size`.
A `bool` is a switch, a `list` takes several words, and a default of `REQUIRED` makes the flag required.
"""

import argparse
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError
from pydantic.fields import FieldInfo

T = TypeVar("T")
REQUIRED = ...
BATCH_SIZE = 64


def as_list(value: Any) -> list[Any]:
    """Wrap a single value: a list's only item may be given without brackets."""
    return value if isinstance(value, list) else [value]


AS_LIST = BeforeValidator(as_list)
OneOrMore = Annotated[list[T], Field(min_length=1), AS_LIST]


def flag(default: Any, help: str, metavar: Any = None, **for_argparse: Any) -> Any:
    """Declare an option that is typed as `--name`. With a tuple as `metavar`, it takes one word for each item."""
    return Field(default, description=help, json_schema_extra={"metavar": metavar, **for_argparse})


def positional(default: Any, help: str, metavar: str) -> Any:
    return flag(default, help, metavar, positional=True)


DEVICE = flag("auto", "cpu, cuda, cuda:N or mps (default: a CUDA GPU if there is one)")
OVERWRITE = flag(False, "also replace files that Couplformer did not write, or that were edited since")


class CommandOptions(BaseModel):
    """A workflow's cache keys hash the fields' names, and leave out values that equal the defaults."""

    model_config = ConfigDict(defer_build=True)  # help need not wait for a schema

    @classmethod
    def add_to(cls, parser: argparse.ArgumentParser) -> None:
        """Give the parser an argument for each field. Flags that several commands share come last."""
        arguments = {name: _argparse_keywords(field) for name, field in cls.model_fields.items()}
        for name in list(arguments):
            if arguments[name].pop("positional", False):
                parser.add_argument(name, **arguments.pop(name))
        for name in sorted(arguments, key=lambda name: name in InferenceOptions.model_fields):
            parser.add_argument(_as_flag(name), **arguments[name])

    @classmethod
    def from_words(cls, words: argparse.Namespace, parser: argparse.ArgumentParser) -> Self:
        """Convert and check what was typed. A flag that was left out gets its field's default."""
        try:
            return cls.model_validate({name: value for name, value in vars(words).items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
            parser.error(f"{_as_flag(str(problem['loc'][0]))} {problem['input']!r}: {reason}")


class StorageOptions(CommandOptions):
    storage: str | None = flag(None, "where runs are kept (default: $COUPLFORMER_STORAGE, else ./runs)")


class TrackingOptions(StorageOptions):
    mlflow_uri: str | None = flag(
        None,
        "MLflow's server or database (default: a run folder's own, else $MLFLOW_TRACKING_URI, else the storage's)",
        "URI",
    )


class ModelOptions(TrackingOptions):
    model: str = positional(REQUIRED, "a run or model folder, runs:/ID, or a pretrained timm name", "MODEL")
    trust_code: bool = flag(False, "let the model run the code that it was trained with")


class InferenceOptions(ModelOptions):
    batch_size: PositiveInt = flag(BATCH_SIZE, "images at a time")
    device: str = DEVICE


def _as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _argparse_keywords(field: FieldInfo) -> dict[str, Any]:
    assert isinstance(field.json_schema_extra, dict) and field.description is not None
    help = field.description.replace("%", "%%")
    if field.annotation is bool:
        return {"action": "store_true", "help": help}
    if not field.is_required() and field.default not in (None, []) and "(default:" not in help:
        help = f"{help} (default: {field.default})"
    keywords: dict[str, Any] = {"help": help, **field.json_schema_extra}
    is_positional = "positional" in keywords
    if field.is_required() and not is_positional:
        keywords["required"] = True
    for part in _parts(field.annotation):
        if get_origin(part) is Literal:
            keywords["choices"] = list(dict.fromkeys(map(str, get_args(part))))
        elif get_origin(part) is list and "action" not in keywords:
            keywords["nargs"] = "*" if is_positional and not field.is_required() else "+"
    if isinstance(keywords["metavar"], tuple):
        keywords["nargs"] = len(keywords["metavar"])
    return keywords


def _parts(annotation: Any) -> Iterator[Any]:
    """Walk over a type and all the types inside it."""
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)
