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
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PositiveInt

from pipelines.runtime.console import arguments
from pipelines.runtime.console.options import AS_LIST, CommandOptions, OneOrMore
from pipelines.runtime.console.output import Output


def _read_shared_arguments() -> dict[str, Any]:
    """Run couplformer/benchmark/arguments.py as a file: importing it would import torch, just to print help."""
    package = importlib.util.find_spec("couplformer")
    assert package is not None and package.origin is not None
    return runpy.run_path(str(Path(package.origin).parent / "benchmark" / "arguments.py"))


SHARED = _read_shared_arguments()


def _one_of(choices: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"should be one of {', '.join(choices)}")
        return value

    return AfterValidator(check)


Preset = Annotated[str, _one_of(SHARED["PRESETS"])]
Mode = Annotated[str, _one_of(SHARED["MODES"])]
Precision = Annotated[str, _one_of(SHARED["PRECISIONS"])]
Size = Annotated[tuple[int, int], BeforeValidator(SHARED["parse_size"])]


class Options(CommandOptions):
    """What is left out comes from the preset, or else from the benchmark's defaults."""

    models: Annotated[list[str], AS_LIST] = []
    preset: Preset | None = None
    modes: OneOrMore[Mode] | None = None
    batch_sizes: OneOrMore[PositiveInt] | None = None
    sizes: OneOrMore[Size] | None = None
    precisions: OneOrMore[Precision] | None = None
    baseline: str | None = None
    repeats: PositiveInt | None = None
    device: str = "auto"
    no_memory: bool = False
    memory_limit: PositiveInt | None = None
    trust_code: bool = False
    out: str | None = None
    storage: str | None = None
    mlflow_uri: str | None = None
    no_mlflow: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    SHARED["add_arguments"](parser)
    arguments.add_storage(parser)
    arguments.add_mlflow_uri(parser)
    parser.add_argument("--no-mlflow", action="store_true", help="do not record the result")


def run(parsed: argparse.Namespace) -> Output:
    return benchmark(Options.from_arguments(parsed))


def benchmark(options: Options) -> Output:
    from couplformer.benchmark.report import noise_warnings, table, write_report
    from couplformer.benchmark.suite import run_benchmark
    from pipelines.runtime.inputs import models
    from pipelines.runtime.locations import output_location
    from pipelines.runtime.tracking import results

    out = options.out and output_location(options.out)
    if out and out.is_local:
        out.path.mkdir(parents=True, exist_ok=True)  # fail now, and not after the timing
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
