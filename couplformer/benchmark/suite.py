"""From the command line's options to a benchmark's rows."""

import argparse
import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from couplformer.backends.cpu import library
from couplformer.benchmark import arguments, headline, timing
from couplformer.benchmark.cases import Case, Subject, exported_file, groups_of_cases, without_cpu_modes
from couplformer.benchmark.counting import backend_of, multiply_adds
from couplformer.benchmark.memory import measure_memory
from couplformer.benchmark.report import Row
from couplformer.errors import CouplformerError
from couplformer.hardware import choose_device, describe_hardware, is_out_of_memory, keep_freed_memory

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MIB = 1 << 20


def run_benchmark(options: argparse.Namespace) -> dict[str, Any]:
    """Measure every case that the options ask for. The result is what `--json` prints."""
    device = choose_device(options.device)
    keep_freed_memory()  # as in a run; or a model that needs more memory would also be timed for its page faults
    if options.preset != arguments.HEADLINE:
        return _run(options, device)
    results = [_run(part, device) for part in headline.parts(options, device)]
    rows = [row for result in results for row in result["rows"]]
    return results[0] | {"rows": rows, "headline": headline.figures(rows)}


def _run(options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    arguments.fill_defaults(options)
    subjects = [Subject.parse(text, options.modes, options.trust_code) for text in options.models]
    if device.type != "cpu" and arguments.has_preset_modes(options):
        subjects = without_cpu_modes(subjects)
    baseline = _baseline(subjects, options.baseline)
    groups = groups_of_cases(subjects, options, device)
    to_count = {(case.subject.label, case.size): case for cases in groups for case in cases}
    counted = {key: _count(case) for key, case in to_count.items()}  # this also refuses a wrong model before any timing

    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        for cases in groups:
            rows += _measure_group(cases, counted, baseline, options, Path(scratch))
    hardware = describe_hardware(device) | {"cpu_kernels": device.type == "cpu" and library.available()}
    return {
        "format_version": FORMAT_VERSION,
        "hardware": hardware,
        "baseline": baseline,
        "repeats": options.repeats,
        "rows": rows,
    }


def _baseline(subjects: list[Subject], asked: str | None) -> str:
    labels = [subject.label for subject in subjects]
    if asked is None:
        return next((label for label in labels if label.startswith("swin_tiny")), labels[0])
    if asked not in labels:
        raise CouplformerError(f"the baseline {asked!r} is not among the models: {', '.join(labels)}")
    return asked


def _count(case: Case) -> Row:
    model = case.subject.build(case.size)
    backend = backend_of(model, case.device)
    macs = multiply_adds(model, (case.subject.channels, *case.size))
    return {"parameters": sum(parameter.numel() for parameter in model.parameters()), "macs": macs, "backend": backend}


def _measure_group(
    cases: list[Case], counted: dict[Any, Row], baseline: str, options: argparse.Namespace, scratch: Path
) -> list[Row]:
    rows = [
        {"model": case.subject.label, "mode": case.mode, "precision": case.precision, "batch": case.batch}
        | {"height": case.size[0], "width": case.size[1], "status": "ok"}
        | counted[case.subject.label, case.size]
        | ({} if (case.mode, case.precision) == ("eager", "fp32") else {"backend": None})  # the others choose their own
        for case in cases
    ]
    torch.compiler.reset()  # or a long benchmark would reach the limit on recompiling, and silently run eagerly
    if not options.no_memory:  # first, while this process holds none of the models
        limit = options.memory_limit * MIB if options.memory_limit else None
        for case, row in zip(cases, rows, strict=True):
            with _failure_as_status(case, row, "Measuring the memory of"):
                row |= _memory(case, scratch, limit)
    calls = _warm_calls(cases, rows, scratch)

    log.info("Timing %d rounds", options.repeats)
    device = cases[0].device
    product, product_macs = timing.large_product(device)
    *measured, product_rounds = timing.time_in_turn([*calls.values(), product], options.repeats, device)
    timed = {number: rounds for number, rounds in zip(calls, measured, strict=True) if rounds}
    for number in calls.keys() - timed.keys():
        rows[number]["status"] = "out of memory"

    all_medians = [(cases[number], _medians(rounds)) for number, rounds in timed.items()]
    for number, rounds in timed.items():
        case = cases[number]
        row = rows[number]
        row |= _times(rounds, case.batch)
        if row["macs"] and product_rounds and case.precision == "fp32" and "int8" not in case.mode:
            seconds_per_mac = _medians(product_rounds) / product_macs
            floor = seconds_per_mac * row["macs"] * case.batch * (3 if case.trains else 1)
            row["floor_share"] = float(np.median(floor / _medians(rounds)))
        row |= _ratios(case, _medians(rounds), all_medians, baseline)
    return rows


def _memory(case: Case, scratch: Path, limit: int | None) -> Row:
    if case.is_exported:
        exported_file(case, scratch)  # here, so that tracing does not count against the limit
    if case.device.type == "cuda":
        torch.cuda.empty_cache()
    memory = measure_memory(case, scratch, limit)
    kept = None if memory.kept is None else memory.kept / MIB
    return {"peak_memory_mib": memory.peak / MIB, "kept_mib_per_image": kept}


def _warm_calls(cases: list[Case], rows: list[Row], scratch: Path) -> dict[int, Callable[[], object]]:
    """Prepare each case and call it once. Returns the calls that work, by the number of their row."""
    calls = {}
    for number, (case, row) in enumerate(zip(cases, rows, strict=True)):
        if row["status"] == "ok":
            with _failure_as_status(case, row, "Warming up"):
                call = case.prepare(scratch)
                call()
                calls[number] = call
    return calls


def _medians(rounds: timing.Rounds) -> np.ndarray:
    """Each round's median, in seconds."""
    return np.array([np.median(turn) for turn in rounds])


@contextlib.contextmanager
def _failure_as_status(case: Case, row: Row, doing: str) -> Iterator[None]:
    """Note a failure in the case's row, so that the other cases are still measured."""
    log.info("%s %s, %s, %d x %d x %d", doing, case.subject.label, case.mode, case.batch, *case.size)
    try:
        yield
    except Exception as error:
        row["status"] = "out of memory" if is_out_of_memory(error) else "failed"
        row["error"] = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        log.warning("That did not work: %s", row["error"])


def _times(rounds: timing.Rounds, batch: int) -> Row:
    low, median, high, p95 = (1000 * np.percentile(np.concatenate(rounds), [25, 50, 75, 95])).tolist()
    return {
        "median_ms": median,
        "p95_ms": p95,
        "spread": (high - low) / median,
        "ms_per_image": median / batch,
        "images_per_second": 1000 * batch / median,
        "round_ms": (1000 * _medians(rounds)).tolist(),
    }


def _ratios(case: Case, own: np.ndarray, others: list[tuple[Case, np.ndarray]], baseline: str) -> Row:
    """Compare a case with the baseline: in its eager mode, and in whichever of its unquantised modes was fastest."""
    rivals = [
        (other.mode, times / own)
        for other, times in others
        if (other.subject.label, other.trains, other.precision) == (baseline, case.trains, case.precision)
        and "int8" not in other.mode
    ]
    if not rivals:
        return {}
    eager_rivals = [(mode, ratios) for mode, ratios in rivals if mode in ("eager", "train")]
    mode, ratios = (eager_rivals or rivals)[0]
    best_mode, best_ratios = min(rivals, key=lambda rival: np.median(rival[1]))
    against = {
        "speedup": float(np.median(ratios)),
        "speedup_quartiles": np.percentile(ratios, [25, 75]).tolist(),
        "baseline_mode": mode,
    }
    if len(rivals) > 1:
        return against | {"speedup_over_best": float(np.median(best_ratios)), "baseline_best_mode": best_mode}
    return against
