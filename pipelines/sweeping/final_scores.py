"""A finished trial's scores on `test`. They are kept in its folder, and nothing is chosen by them."""

import logging

import torch

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from pipelines.runtime.errors import describe
from pipelines.runtime.inputs.models import open_model
from pipelines.runtime.scoring.evaluation import evaluate_model
from pipelines.runtime.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

TEST_SCORES = "test.json"
LARGEST_BATCH = 64


def scores_on_test(
    run: RunFolder, data: Location, device: torch.device, cpus: int | None = None
) -> dict[str, float] | None:
    """Read the scores, or compute them. There are none if the run is unfinished, or its data has no `test`."""
    if (result := run.result()) is None:
        return None
    if result["split"] == "test":
        return result
    file = run.location / TEST_SCORES
    if file.is_file() and (stored := file.read_json())["steps"] == result["steps"]:
        return stored
    if "test" not in (prepared := PreparedSet(data)).counts:
        return None

    log.info("Scoring %s on test", run.location.name)
    train = run.recipe().train
    batch_size = min(LARGEST_BATCH, train.micro_batch_limit or train.batch_size)
    try:
        model = open_model(run.location.uri, trust_code=True)  # the sweep's own recipe names that code
        scores = evaluate_model(model, prepared, "test", batch_size, device, cpus=cpus)
    except Exception as error:  # the trial itself has succeeded
        log.warning("%s could not be scored on test: %s", run.location.name, describe(error))
        return None
    numbers = {key: value for key, value in scores.items() if isinstance(value, int | float)}
    numbers["steps"] = result["steps"]
    file.write_json(numbers)
    return numbers
