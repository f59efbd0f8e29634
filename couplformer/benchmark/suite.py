"""From the command line's options to a benchmark's rows."""

import argparse
import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from couplformer import kernels
from couplformer.benchmark import arguments, timing
from couplformer.benchmark.cases import Case, Subject, exported_file, groups_of_cases
from couplformer.benchmark.counting import multiply_adds
from couplformer.benchmark.memory import measure_memory
from couplformer.errors import CouplformerError
from couplformer.hardware import choose_device, describe_hardware, is_out_of_memory

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
Row = dict[str, Any]


def run_benchmark(options: argparse.Namespace) -> dict[str, Any]:
    arguments.fill_defaults(options)
    device = choose_device(options.device)
    subjects = [Subject.parse(text, options.modes, options.trust_code) for text in options.models]
    baseline, groups = _baseline(subjects, options.baseline), groups_of_cases(subjects, options, device)
    counts = {(case.subject.label, case.size): case for cases in groups for case in cases}
    counted = {key: _count(case) for key, case in counts.items()}  # this also refuses a wrong model before any timing

    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        for cases in groups:
            rows += _measure_group(cases, counted, baseline, options, Path(scratch))
    hardware = describe_hardware(device) | {"cpu_kernels": device.type == "cpu" and kernels.available()}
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
    macs = multiply_adds(model, (case.subject.arguments.get("in_chans", 3), *case.size))
    return {"parameters": sum(parameter.numel() for parameter in model.parameters()), "macs": macs}


def _measure_group(
    cases: list[Case], counted: dict[Any, Row], baseline: str, options: argparse.Namespace, scratch: Path
) -> list[Row]:
    rows = [
        {"model": case.subject.label, "mode": case.mode, "precision": case.precision, "batch": case.batch}
        | {"height": case.size[0], "width": case.size[1], "status": "ok"}
        | counted[case.subject.label, case.size]
        for case in cases
    ]
    torch.compiler.reset()  # or a long benchmark would reach the limit on recompiling, and silently run eagerly
    # Memory comes first, while this process holds none of the models.
    for case, row in () if options.no_memory else zip(cases, rows, strict=True):
        with _failure_as_status(case, row, "Measuring the memory of"):
            if case.mode.startswith("onnx"):
                exported_file(case, scratch)
            if case.device.type == "cuda":
                torch.cuda.empty_cache()
            memory = measure_memory(case, scratch, options.memory_limit and options.memory_limit << 20)
            row |= {"peak_memory_mib": memory.peak / 2**20, "kept_mib_per_image": memory.kept and memory.kept / 2**20}
    calls = {}
    for number, (case, row) in enumerate(zip(cases, rows, strict=True)):
        if row["status"] == "ok":
            with _failure_as_status(case, row, "Warming up"):
                call = case.prepare(scratch)
                call()
                calls[number] = call

    log.info("Timing %d rounds", options.repeats)
    product, product_macs = timing.large_product(cases[0].device)
    *measured, of_product = timing.time_in_turn([*calls.values(), product], options.repeats, cases[0].device)
    timed = {number: rounds for number, rounds in zip(calls, measured, strict=True) if rounds}
    typical = {number: np.array([np.median(turn) for turn in rounds]) for number, rounds in timed.items()}
    for number in calls.keys() - timed.keys():
        rows[number]["status"] = "out of memory"
    for number, rounds in timed.items():
        case, row = cases[number], rows[number]
        row |= _times(rounds, case.batch)
        if row["macs"] and of_product and case.precision == "fp32" and "int8" not in case.mode:
            per_mac = np.array([np.median(turn) for turn in of_product]) / product_macs
            floor = per_mac * row["macs"] * case.batch * (3 if case.trains else 1)
            row["floor_share"] = float(np.median(floor / typical[number]))
        row |= _ratios(case, typical[number], [(cases[other], times) for other, times in typical.items()], baseline)
    return rows


@contextlib.contextmanager
def _failure_as_status(case: Case, row: Row, doing: str) -> Iterator[None]:
    """One case that cannot run must not cost the others' measurements."""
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
        "round_ms": [1000 * float(np.median(turn)) for turn in rounds],
    }


def _ratios(case: Case, own: np.ndarray, others: list[tuple[Case, np.ndarray]], baseline: str) -> Row:
    """Against the baseline in its first mode of this kind, and in whichever of its unquantised modes was fastest."""
    rivals = [
        (other.mode, times / own)
        for other, times in others
        if (other.subject.label, other.trains, other.precision) == (baseline, case.trains, case.precision)
        and "int8" not in other.mode
    ]
    if not rivals:
        return {}
    mode, ratios = next((rival for rival in rivals if rival[0] in ("eager", "train")), rivals[0])
    best_mode, best_ratios = min(rivals, key=lambda rival: np.median(rival[1]))
    against = {
        "speedup": float(np.median(ratios)),
        "speedup_quartiles": np.percentile(ratios, [25, 75]).tolist(),
        "baseline_mode": mode,
    }
    if len(rivals) > 1:
        return against | {"speedup_over_best": float(np.median(best_ratios)), "baseline_best_mode": best_mode}
    return against
