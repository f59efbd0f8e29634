"""Measure speed and memory, side by side.

examples:
  couplformer benchmark
  couplformer benchmark --preset headline
  couplformer benchmark runs/my-run resnet18 --modes eager train --sizes 32 64 --out speed/
"""

import argparse
import importlib.util
import runpy
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, create_model

from pipelines.runtime.console.options import AS_LIST, OVERWRITE, OneOrMore, TrackingOptions, flag, positional
from pipelines.runtime.console.output import Output


def _timing_fields() -> dict[str, Any]:
    """Make fields of the flags of `python -m couplformer.benchmark`, which has to run without pydantic.

    Their module is run as a file: importing it would import torch, just to print help.
    """
    package = importlib.util.find_spec("couplformer")
    assert package is not None and package.origin is not None
    module = runpy.run_path(str(Path(package.origin).parent / "benchmark" / "arguments.py"))
    parser = argparse.ArgumentParser(add_help=False)
    module["add_arguments"](parser)
    return {action.dest: _as_field(action) for action in parser._actions}


def _as_field(action: Any) -> tuple[Any, Any]:
    if not action.option_strings:
        return Annotated[list[str], AS_LIST], positional([], action.help, action.metavar)
    kind: Any = bool if action.nargs == 0 else str
    if action.choices:
        kind = Literal[tuple(action.choices)]
    elif action.type:
        kind = Annotated[Any, BeforeValidator(lambda value: action.type(str(value)))]
    if action.nargs == "+":
        kind = OneOrMore[kind]
    return kind, flag(action.default, action.help, action.metavar)


TimingOptions: Any = create_model("TimingOptions", __base__=TrackingOptions, **_timing_fields())


class Options(TimingOptions):
    """What is left out comes from the preset, or else from the benchmark's defaults."""

    no_mlflow: bool = flag(False, "do not record the result")
    overwrite: bool = OVERWRITE


def run(options: Options) -> Output:
    from couplformer.benchmark.report import REPORT_FILES, noise_warnings, table, write_report
    from couplformer.benchmark.suite import run_benchmark
    from pipelines.runtime.inputs import models
    from pipelines.runtime.storage.outputs import output_folder
    from pipelines.runtime.tracking import results

    out = options.out and output_folder(options.out, options.overwrite, REPORT_FILES)
    with tempfile.TemporaryDirectory() as scratch:
        given = [models.model_and_modes(text)[0] for text in options.models]
        target = None if options.no_mlflow else results.find_target(given, options.storage, options.mlflow_uri)
        local = {
            text: models.local_copy(text, Path(scratch) / str(n), options.storage, options.mlflow_uri)
            for n, text in enumerate(given)
        }
        timed = argparse.Namespace(**dict(options))
        timed.models = [text.replace(name, local[name], 1) for text, name in zip(options.models, given, strict=True)]
        timed.baseline = local.get(timed.baseline, timed.baseline)
        result = run_benchmark(timed)
        names = {copy: text for text, copy in local.items()}
        result["baseline"] = names.get(result["baseline"], result["baseline"])
        for row in result["rows"]:
            row["model"] = names.get(row["model"], row["model"])
        result["warnings"] = noise_warnings(result)

        report = Path(scratch) / "report"
        write_report(result, report)
        if out:
            out.copy_from(report)
        if target:
            result["mlflow_run_id"] = results.record(target, result, report)
    return Output(result, table(result))


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
