"""What each trial's model costs: its parameters, its multiply-adds and its speed at inference.

The trials' own speeds cannot be compared, since they shared the machine with different neighbours. So after the last
trial, each distinct architecture is timed in turn with the others, as `benchmark` does it.
"""

import hashlib
import json
import logging
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from couplformer import user_code
from couplformer.benchmark import timing
from couplformer.benchmark.cases import Case, Subject
from couplformer.benchmark.counting import backend_of, multiply_adds
from couplformer.benchmark.report import NOISY
from couplformer.benchmark.workloads import workload_of
from couplformer.hardware import describe_hardware
from data_prep.files import Location
from pipelines.runtime.console.output import counted
from pipelines.runtime.storage.records import record_name
from pipelines.runtime.training.plan import Plan

log = logging.getLogger(__name__)

COSTS = "costs.json"
ROUNDS = 5
MODELS_AT_ONCE = 12  # those that take turns are all in memory

Costs = dict[str, Any]


def stored_costs(plans: dict[str, Plan], folder: Location, batch_size: int) -> tuple[dict[str, Costs], str] | None:
    """Read each trial's costs, and a sentence on how the speeds were measured, unless some trial has none."""
    keys = {name: _architecture(plan) for name, plan in plans.items()}
    file = folder / COSTS
    stored = file.read_json() if file.is_file() else {}
    if stored.get("batch_size") != batch_size or not stored["models"].keys() >= set(keys.values()):
        return None
    return {name: stored["models"][key] for name, key in keys.items()}, stored["note"]


def borrow_costs(plans: dict[str, Plan], folder: Location, batch_size: int) -> bool:
    """In a workflow, copy the costs of another sweep that has timed all these models, so that each has one speed."""
    if (folder.parent / record_name("workflow")).is_file():
        for other in (folder.parent / name for name in folder.parent.children()):
            if stored_costs(plans, other, batch_size):
                (folder / COSTS).write((other / COSTS).read())
                return True
    return False


def measure_costs(plans: dict[str, Plan], folder: Location, batch_size: int, device: torch.device) -> None:
    """Measure all models, since speeds from different days cannot be compared. A `batch_size` of 0 times nothing."""
    with torch.random.fork_rng(devices=[]):  # building a model should not move the caller's random stream
        costs = _measure({_architecture(plan): plan for plan in plans.values()}, batch_size, device)
    (folder / COSTS).write_json(costs)


def _architecture(plan: Plan) -> str:
    config = plan.config
    facts = [config.name, config.arguments, config.preprocessing.size, plan.parameters]
    if config.head_settings:  # some of them cost time and no parameters
        facts.append(config.head_settings)
    if config.code:
        facts.append(user_code.fingerprint(config.code))
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _subject(plan: Plan) -> Subject:
    config = plan.config
    arguments = {key: value for key, value in config.arguments.items() if key != "img_size"}
    return Subject(config.name, config.name, arguments, config.preprocessing.size, ("eager",), workload_of(config))


def _measure(plans: dict[str, Plan], batch_size: int, device: torch.device) -> dict[str, Any]:
    subjects = {key: _subject(plan) for key, plan in plans.items()}
    models: dict[str, Costs] = {}
    for key, subject in subjects.items():
        model = subject.build(subject.size)
        backend = backend_of(model, device)
        macs = multiply_adds(model, (subject.channels, *subject.size))
        models[key] = {"parameters": plans[key].parameters, "macs": macs}
        if batch_size:
            models[key] |= {"images_per_second": None, "images_per_second_std": None, "backend": backend}
    if not batch_size:
        return {"batch_size": 0, "models": models, "note": ""}

    log.info("Timing %s", counted(len(subjects), "model"))
    is_noisy = False
    for key, speeds in _speeds(subjects, batch_size, device).items():
        models[key]["images_per_second"] = statistics.median(speeds)
        models[key]["images_per_second_std"] = statistics.stdev(speeds)
        is_noisy |= max(speeds) > NOISY * min(speeds)
    return {"batch_size": batch_size, "models": models, "note": _note(batch_size, device, is_noisy)}


def _speeds(subjects: dict[str, Subject], batch_size: int, device: torch.device) -> dict[str, list[float]]:
    """Measure each model's images per second in each round. A model that runs out of memory is left out.

    The first model takes part in every group, and a later group is scaled by how much the machine has drifted.
    """
    first, *others = subjects
    speeds: dict[str, list[float]] = {}
    for start in range(0, len(others) or 1, MODELS_AT_ONCE - 1):
        group = [first, *others[start : start + MODELS_AT_ONCE - 1]]
        timed = timing.time_in_turn([_inference(subjects[key], batch_size, device) for key in group], ROUNDS, device)
        found = {
            key: [batch_size / statistics.median(turn) for turn in rounds]
            for key, rounds in zip(group, timed, strict=True)
            if rounds
        }
        drift = 1.0
        if first in speeds and first in found:
            drift = statistics.median(found.pop(first)) / statistics.median(speeds[first])
        speeds |= {key: [speed / drift for speed in own] for key, own in found.items()}
    return speeds


def _inference(subject: Subject, batch_size: int, device: torch.device) -> Callable[[], object]:
    return Case(subject, "eager", subject.size, batch_size, "fp32", device).prepare(scratch=Path())  # it writes nothing


def _note(batch_size: int, device: torch.device, is_noisy: bool) -> str:
    hardware = describe_hardware(device)
    machine = hardware["device"]
    if device.type == "cpu":
        machine = f"{hardware['cpu']} with {counted(int(hardware['threads']), 'thread')}"
    note = f"Images/s is eager float32 inference in batches of {batch_size}, on {machine}."
    note += f" It is the median ± standard deviation of {ROUNDS} rounds, in which the models took turns."
    if is_noisy:
        note += f" The timings were noisy: a model's rounds differ by more than {NOISY - 1:.0%}."
    return note
