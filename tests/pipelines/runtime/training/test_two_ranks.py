"""Segmentation and multi-label runs as two ranks of DDP, beside the same runs as one."""

import pytest
import torch
import torch.distributed as dist
from making import small_recipe
from masks import label_table, mask_folders

from data_prep.files import Location
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.plan import make_plan


def started(recipe):
    storage = Location.of(recipe.storage)
    plan = make_plan(recipe, storage, open_data(recipe.data.path, storage))
    RunFolder(plan.run).start(plan.recipe, plan.fingerprint)
    return plan


@pytest.mark.slow
def test_two_ranks_train_and_score_as_one_does(tmp_path):
    import ranks

    words = ["task=segmentation", "segmentation.channels=16", "data.image_size=32", "data.repeats=1"]
    sources = {mask_folders(tmp_path / "masks"): words, label_table(tmp_path): ["train.threshold=true"]}
    plans = {
        size: [started(small_recipe(data, tmp_path / f"{size}{data.name}", *own)) for data, own in sources.items()]
        for size in (1, 2)
    }
    torch.multiprocessing.spawn(ranks.train_and_score, (2, plans[2], tmp_path), nprocs=2)
    assert not dist.is_initialized()
    for alone, together, reported in zip(plans[1], plans[2], torch.load(tmp_path / "scores"), strict=True):
        exact = {key: value for key, value in reported.items() if key not in ("eval_loss", "steps", "chosen_on_val")}
        assert exact.items() <= ranks.scores_of(together).items()
        assert ranks.train_worker(alone, 0, "cpu", 1)["eval_loss"] == pytest.approx(reported["eval_loss"], rel=1e-3)
