"""Segmentation, multi-label and few-shot runs as two ranks of DDP, beside the same runs as one."""

import pytest
import torch
import torch.distributed as dist
from making import small_recipe
from masks import label_table, mask_folders
from safetensors.torch import save

from couplformer.saved import plain_tensors
from data_prep.files import Location
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.plan import make_plan


def started(recipe):
    storage = Location.of(recipe.storage)
    plan = make_plan(recipe, storage, open_data(recipe.data.path, storage))
    RunFolder(plan.run).start(plan.recipe, plan.fingerprint)
    if recipe.model.init:
        RunFolder(plan.run).starting_weights.write(save(plain_tensors(plan.starting_weights())))
    return plan


@pytest.mark.slow
def test_two_ranks_train_and_score_as_one_does(finished_run, shards, tmp_path):
    import ranks

    words = ["task=segmentation", "segmentation.channels=16", "data.image_size=32", "data.repeats=1"]
    sources = {mask_folders(tmp_path / "masks"): words, label_table(tmp_path): ["train.threshold=true"]}
    plans = {
        size: [started(small_recipe(data, tmp_path / f"{size}{data.name}", *own)) for data, own in sources.items()]
        for size in (1, 2)
    }
    words = [f"model.init={finished_run}", f"data.path={shards}", f"storage={tmp_path}", "data.image_size=16"]
    heads = [started(load_recipe("few-shot", [*words, f"name=head{size}"])) for size in (1, 2)]
    torch.multiprocessing.spawn(ranks.train_and_score, (2, [*plans[2], heads[1]], tmp_path), nprocs=2)
    assert not dist.is_initialized()
    *scores, of_two = torch.load(tmp_path / "scores")
    of_one = ranks.train_worker(heads[0], 0, "cpu", 1)
    assert (of_two["count"], of_two["test"]["count"]) == (48, 15)
    assert of_two["eval_loss"] == pytest.approx(of_one["eval_loss"], abs=1e-3)
    for alone, together, reported in zip(plans[1], plans[2], scores, strict=True):
        exact = {key: value for key, value in reported.items() if key not in ("eval_loss", "steps", "chosen_on_val")}
        assert exact.items() <= ranks.scores_of(together).items()
        assert ranks.train_worker(alone, 0, "cpu", 1)["eval_loss"] == pytest.approx(reported["eval_loss"], rel=1e-3)
