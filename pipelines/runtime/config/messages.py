"""pydantic's errors as one short line per key, with the key that was probably meant."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.spelling import unknown_key
from pipelines.runtime.errors import UsageError

Schema = TypeVar("Schema", bound=BaseModel)


def checked(schema: type[Schema], tree: dict[str, Any]) -> Schema:
    """Build `schema` from what a user wrote, or refuse it with one line for each wrong key."""
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UsageError(_explain(error, schema)) from None


def _explain(error: ValidationError, schema: type[BaseModel]) -> str:
    known = _keys(schema)
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        path = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            given = problem["input"]
            for key in flatten(given, f"{path}.") if isinstance(given, dict) and given else [path]:
                reasons[key] = [unknown_key(key, known)]
            continue
        key = max((key for key in known if f"{path}.".startswith(f"{key}.")), key=len, default=path)
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if not path:
            reasons[key] = [reason]
        elif problem["type"] == "missing":
            reasons[key] = [f"{key} is required"]
        elif key in reasons:
            reasons[key].append(reason)
        else:
            reasons[key] = [f"{key}={problem['input']!r}: {reason}"]
    return "\n".join(", or ".join(dict.fromkeys(parts)) for parts in reasons.values())


def _keys(schema: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += _keys(field.annotation, f"{prefix}{name}.")
    return keys
