"""What a sweep ran: its definition, and which version of the user's code each trial has."""

import re
from dataclasses import replace

from couplformer import user_code
from data_prep.files import Location
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.yaml_files import as_yaml
from pipelines.runtime.errors import without_password
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.parent_run import ParentRun
from pipelines.sweeping.definition import Sweep
from pipelines.sweeping.trials import Trial

DEFINITION = "sweep.yaml"


def keep_definition(sweep: Sweep, parent: ParentRun) -> None:
    """Store the sweep's file with its recipe and the command's overrides written in, so that it stands alone."""
    text = without_password(as_yaml(sweep.model_dump(exclude_defaults=True)).decode())
    (parent.file.parent / DEFINITION).write(text.encode())
    with parent.if_mlflow_answers():
        parent.client.log_text(parent.run_id, text, DEFINITION)


def code_of(trials: list[Trial]) -> user_code.Code:
    return user_code.collect({user_code.name_of(one) for trial in trials for one in trial.recipe.code_references})


def for_current_code(trial: Trial, folder: Location) -> Trial:
    """Give a trial another name if its folder holds a run of other code. That run stays, and is in no table."""
    if not (code := code_of([trial])):
        return trial
    name = f"{trial.name}-code={user_code.fingerprint(code)}"
    if RunFolder(folder / name).exists() or RunFolder(folder / trial.name).edited_files(user_code.digests(code)):
        return replace(trial, name=name, recipe=changed(trial.recipe, {"name": name}))
    return trial


def usual_name(name: str) -> str:
    return re.sub(r"-code=\w+$", "", name)
