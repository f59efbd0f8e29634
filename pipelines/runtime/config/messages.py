"""pydantic's errors as one short line per key, with the key that was probably meant."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from couplformer_settings.keys import declared_keys
from pipelines.runtime.config.keys import flatten, unseen_character
from pipelines.runtime.errors import UsageError

Schema = TypeVar("Schema", bound=BaseModel)


def checked(schema: type[Schema], tree: dict[str, Any]) -> Schema:
    """Build `schema` from what a user wrote, or refuse it with one line for each wrong key."""
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UsageError(_explain(error, schema)) from None


def _explain(error: ValidationError, schema: type[BaseModel]) -> str:
    known = [key for key, _, _ in declared_keys(schema)]
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        path = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            given = problem["input"]
            for key in flatten(given, f"{path}.") if isinstance(given, dict) and given else [path]:
                reasons[key] = [_unknown_key(key, known)]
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


def _unknown_key(key: str, known: list[str]) -> str:
    unseen = f" It holds {found}." if (found := unseen_character(key)) else ""
    meant = _meant(key, known)
    return f"{key} is not a known key.{unseen}" + (f" Did you mean {meant}?" if meant else "")


def _meant(key: str, known: list[str]) -> str | None:
    section, _, last = key.rpartition(".")
    if same_ending := [other for other in known if other.rsplit(".", 1)[-1] == last]:
        return _closest(key, same_ending) or same_ending[0]
    if last == "learning_rate":  # no measure of spelling gets from this to `lr`
        return "train.lr"
    siblings = {other.rsplit(".", 1)[-1]: other for other in known if other.rpartition(".")[0] == section}
    return siblings.get(_closest(last, siblings) or "") or _closest(key, known)


def _closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)), None)
