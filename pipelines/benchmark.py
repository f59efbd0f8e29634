"""Measure speed and memory, side by side.

examples:
  couplformer benchmark
  couplformer benchmark --preset paper
  couplformer benchmark runs/my-run resnet18 --modes eager train --sizes 32 64 --out speed/
"""

import argparse
import importlib.util
import runpy
import tempfile
from pathlib import Path

from pipelines.runtime.console import arguments
from pipelines.runtime.console.output import Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Read as a file: importing it would import its package, and so torch, just to print help.
    package = importlib.util.find_spec("couplformer")
    assert package is not None and package.origin is not None
    runpy.run_path(str(Path(package.origin).parent / "benchmark" / "arguments.py"))["add_arguments"](parser)
    arguments.add_storage(parser)
    arguments.add_mlflow_uri(parser)
    parser.add_argument("--no-mlflow", action="store_true", help="do not record the result")


def run(options: argparse.Namespace) -> Output:
    from couplformer.benchmark.cases import split_modes
    from couplformer.benchmark.report import table, write_report
    from couplformer.benchmark.suite import run_benchmark
    from pipelines.runtime.inputs import models
    from pipelines.runtime.places import output_location
    from pipelines.runtime.tracking import results

    out = options.out and output_location(options.out)
    if out and out.is_local:
        out.path.mkdir(parents=True, exist_ok=True)  # fail now, and not after the timing
    with tempfile.TemporaryDirectory() as scratch:
        given = [split_modes(text)[0] for text in options.models]
        target = None if options.no_mlflow else results.find_target(given, options.storage, options.mlflow_uri)
        local = {
            text: models.local_copy(text, Path(scratch) / str(n), options.storage, options.mlflow_uri)
            for n, text in enumerate(given)
        }
        options.models = [text.replace(name, local[name], 1) for text, name in zip(options.models, given, strict=True)]
        options.baseline = local.get(options.baseline, options.baseline)
        result = run_benchmark(options)
        names = {copy: text for text, copy in local.items()}
        for holder, key in [(result, "baseline"), *((row, "model") for row in result["rows"])]:
            holder[key] = names.get(holder[key], holder[key])

        write_report(result, report := Path(scratch) / "report")
        if out:
            out.copy_from(report)
        if target:
            result["mlflow_run_id"] = results.record(target, result, report)
    return Output(result, table(result))


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
