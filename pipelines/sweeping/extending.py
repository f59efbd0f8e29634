"""Finding the sweep that a command with other grid values continues.

Overrides become part of a sweep's name. Left at that, a wider grid would train its finished trials again elsewhere.
"""

import logging
from collections.abc import Sequence

from data_prep.files import Location
from pipelines.runtime.console.output import counted
from pipelines.runtime.storage.records import read_record
from pipelines.sweeping.definition import RECORD, Sweep, load_sweep
from pipelines.sweeping.trials import Trial

log = logging.getLogger(__name__)

OF_THE_AXES = ("grid", "samples")  # these decide which trials there are, and not what a given trial computes


def family_of(name_or_path: str, overrides: Sequence[str]) -> str:
    """Return the name that the sweep would have without the overrides of its axes."""
    others = [word for word in overrides if word.partition("=")[0].partition(".")[0] not in OF_THE_AXES]
    return load_sweep(name_or_path, others).name


def extending(sweep: Sweep, trials: list[Trial], family: str, storage: Location) -> Sweep:
    """Rename a new sweep to the one of its family that already has most of its trials, if any has one."""
    if sweep.name == family or (storage / sweep.name / RECORD).is_file():
        return sweep
    names = {trial.name for trial in trials}
    shared = {}
    for name in storage.children():
        record = read_record(storage / name, "sweep") if name.startswith(family) else None
        if record and record.get("family", name) == family:
            shared[name] = len(names.intersection((storage / name).children()))
    if not any(shared.values()):
        return sweep
    name = max(shared, key=lambda name: shared[name])
    log.info(
        "This extends the sweep %s, which already has %s. Add name=NEW_NAME to start a sweep of its own.",
        name,
        f"{shared[name]} of its {counted(len(trials), 'trial')}",
    )
    return sweep.model_copy(update={"name": name})
