"""A finished trial's scores on `test`. They are kept in its folder, and nothing is chosen by them."""

import torch

from couplformer.saved import config_of
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from pipelines.runtime.inputs.models import open_runs_model
from pipelines.runtime.inputs.seen_images import unseen
from pipelines.runtime.scoring.evaluation import score_split, scored_part
from pipelines.runtime.storage.run_folder import RunFolder

TEST_SCORES = "test.json"
LARGEST_BATCH = 64


def stored_test_scores(run: RunFolder) -> dict[str, float] | None:
    result = run.result()
    if result is None or not _reads_labels(run):
        return None
    if result["split"] == "test":
        return result
    file = run.location / TEST_SCORES
    if file.is_file() and (stored := file.read_json())["steps"] == result["steps"]:
        return stored
    return None


def lacks_test_scores(run: RunFolder, data: Location) -> bool:
    """Tell whether there is something to score: the run has finished, it reads labels, and its data has a `test`."""
    if run.result() is None or stored_test_scores(run) is not None:
        return False
    return _reads_labels(run) and "test" in PreparedSet(data).counts


def _reads_labels(run: RunFolder) -> bool:
    """Without labels, a run's scores say how often it agrees with its teacher, and are no scores on `test`."""
    distill = run.recipe().distill
    return not distill.teacher or bool(distill.labels)


def score_on_test(run: RunFolder, data: Location, device: torch.device, cpus: int | None = None) -> None:
    train = run.recipe().train
    batch_size = min(LARGEST_BATCH, train.micro_batch_limit or train.batch_size)
    model = open_runs_model(run)
    config = config_of(model)
    own, _ = scored_part(config, PreparedSet(data), "test")
    scores, _ = score_split(model, unseen(own, "test", config.trained_on), "test", batch_size, device, cpus)
    numbers = {key: value for key, value in scores.items() if isinstance(value, int | float)}
    (run.location / TEST_SCORES).write_json(numbers | {"steps": (run.result() or {})["steps"]})
