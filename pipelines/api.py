"""The commands as functions, for notebooks and services.

Each returns what the command prints with `--json`, and raises the error whose message the command would print.
An option has its flag's name: `--batch-size 8` is `batch_size=8`. docs/reference/python.md has examples.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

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
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import RunFailedError, UsageError

__all__ = ["DataError", "RunFailedError", "UsageError"]
__all__ += ["evaluate", "export", "predict", "prepare", "sweep", "train", "workflow"]

Place = str | os.PathLike[str]
Keys = Mapping[str, Any] | None
Result = dict[str, Any]


def prepare(source: Place, out: Place | None = None, *, dry_run: bool = False, **options: Any) -> Result:
    """Turn images into shards in `out`."""
    if out is None and not dry_run:
        raise UsageError("`out` is required; to see only how the source is read, pass dry_run=True")
    return _run(prepare_command, source=source, out=out, dry_run=dry_run, **options)


def train(recipe: Place = "quickstart", keys: Keys = None, *, more: int | None = None, dry_run: bool = False) -> Result:
    """Train a model, or continue an interrupted run. `keys` are the overrides, such as {"train.lr": 1e-3}."""
    return _call(train_command.train, os.fspath(recipe), _overrides(keys), more, dry_run)


def evaluate(model: Place, data: Place, **options: Any) -> Result:
    """Score a model on one split of a data set."""
    return _run(evaluate_command, model=model, data=data, **options)


def predict(model: Place, images: Place | Iterable[Place], **options: Any) -> Any:
    """Answer for image files, or folders of them. For images in memory, use `couplformer.Predictor`.

    It returns a list with each image's answer. With a `.parquet` folder as `out`, it returns only the counts.
    """
    files = [images] if isinstance(images, str | os.PathLike) else list(images)
    return _run(predict_command, model=model, images=files, **options)


def export(model: Place, out: Place, **options: Any) -> Result:
    """Write a model as ONNX."""
    return _run(export_command, model=model, out=out, **options)


def sweep(sweep: Place, keys: Keys = None, *, dry_run: bool = False) -> Result:
    """Run a sweep. A trial that failed has an `error` in the result."""
    return _run(sweep_command, sweep=sweep, overrides=_overrides(keys), dry_run=dry_run)


def workflow(workflow: Place, keys: Keys = None, *, force: str | Iterable[str] = (), dry_run: bool = False) -> Result:
    """Run a workflow. A stage that failed has an `error` in the result."""
    stages = [force] if isinstance(force, str) else list(force)
    return _run(workflow_command, workflow=workflow, overrides=_overrides(keys), force=stages, dry_run=dry_run)


def _run(command: ModuleType, /, **given: Any) -> Any:
    known = command.Options.model_fields
    if unknown := given.keys() - known.keys():
        raise UsageError(f"there is no option {min(unknown)!r}; there are {', '.join(known)}")
    options = checked(command.Options, {name: _plain(value) for name, value in given.items() if value is not None})
    return _call(command.run, options)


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
