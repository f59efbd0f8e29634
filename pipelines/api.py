"""The commands as functions, for notebooks and services.

Each returns what the command prints with `--json`, and raises the error whose message the command would print.
An option has its flag's name: `--batch-size 8` is `batch_size=8`. docs/python.md has examples.
"""

import argparse
import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from data_prep.errors import DataError
from pipelines import evaluate as evaluate_command
from pipelines import export as export_command
from pipelines import predict as predict_command
from pipelines import prepare as prepare_command
from pipelines import sweep as sweep_command
from pipelines import train as train_command
from pipelines import workflow as workflow_command
from pipelines.cli import QUIET_DEFAULTS
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.messages import checked
from pipelines.runtime.config.overrides import as_override
from pipelines.runtime.console.options import CommandOptions
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import RunFailedError, UsageError

__all__ = ["DataError", "RunFailedError", "UsageError"]
__all__ += ["evaluate", "export", "predict", "prepare", "sweep", "train", "workflow"]

Place = str | os.PathLike[str]
Keys = Mapping[str, Any] | None
Result = dict[str, Any]
Options = TypeVar("Options", bound=CommandOptions)


def prepare(source: Place, out: Place | None = None, *, dry_run: bool = False, **options: Any) -> Result:
    """Turn images into shards in `out`."""
    if out is None and not dry_run:
        raise UsageError("`out` is required; to see only how the source is read, pass dry_run=True")
    given = _options(prepare_command.Options, source=source, out=out or "-", **options)
    return _call(prepare_command.dry_run if dry_run else prepare_command.prepare, given)


def train(recipe: Place = "quickstart", keys: Keys = None, *, more: int | None = None, dry_run: bool = False) -> Result:
    """Train a model, or continue an interrupted run. `keys` are the overrides, such as {"train.lr": 1e-3}."""
    return _call(train_command.train, os.fspath(recipe), _overrides(keys), more, dry_run)


def evaluate(model: Place, data: Place, **options: Any) -> Result:
    """Score a model on one split of a data set."""
    return _call(evaluate_command.evaluate, _options(evaluate_command.Options, model=model, data=data, **options))


def predict(model: Place, images: Place | Iterable[Place], **options: Any) -> list[Result]:
    """Answer for image files, or folders of them. For images in memory, use `couplformer.Predictor`."""
    files = [images] if isinstance(images, str | os.PathLike) else list(images)
    return _call(predict_command.predict, _options(predict_command.Options, model=model, images=files, **options))


def export(model: Place, out: Place, **options: Any) -> Result:
    """Write a model as ONNX."""
    return _call(export_command.export, _options(export_command.Options, model=model, out=out, **options))


def sweep(sweep: Place, keys: Keys = None, *, dry_run: bool = False) -> Result:
    """Run a sweep. A trial that failed has an `error` in the result."""
    given = argparse.Namespace(sweep=os.fspath(sweep), overrides=_overrides(keys), dry_run=dry_run)
    return _call(sweep_command.run, given)


def workflow(workflow: Place, keys: Keys = None, *, force: str | Iterable[str] = (), dry_run: bool = False) -> Result:
    """Run a workflow. A stage that failed has an `error` in the result."""
    stages = [force] if isinstance(force, str) else list(force)
    given = argparse.Namespace(workflow=os.fspath(workflow), overrides=_overrides(keys), force=stages, dry_run=dry_run)
    return _call(workflow_command.run, given)


def _options(schema: type[Options], **given: Any) -> Options:
    if unknown := given.keys() - schema.model_fields.keys():
        raise UsageError(f"there is no option {min(unknown)!r}; there are {', '.join(schema.model_fields)}")
    return checked(schema, {name: _plain(value) for name, value in given.items() if value is not None})


def _overrides(keys: Keys) -> list[str]:
    return [as_override(key, _plain(value)) for key, value in flatten(dict(keys or {})).items()]


def _plain(value: Any) -> Any:
    """Turn paths into text, and NumPy's numbers and arrays into Python's."""
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _call(command: Callable[..., Output], *arguments: Any) -> Any:
    with _callers_environment(), _callers_logging():
        return json.loads(json.dumps(command(*arguments).value))


@contextlib.contextmanager
def _callers_environment() -> Iterator[None]:
    """Give the commands their quiet defaults, and afterwards take back what they and their libraries have set."""
    before = set(os.environ)
    os.environ.update({name: value for name, value in QUIET_DEFAULTS.items() if name not in before})
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]


@contextlib.contextmanager
def _callers_logging() -> Iterator[None]:
    """Undo what libraries do to the root logger: one call of `logging.info` is enough to give it a handler."""
    root = logging.getLogger()
    handlers = list(root.handlers)
    level = root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
