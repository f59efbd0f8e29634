"""A frozen backbone is stored once, and its run still continues exactly."""

import shutil

import pytest
import safetensors.torch
import torch
from making import train_here, weights

import couplformer
from couplformer.errors import CouplformerError
from couplformer.training import checkpoint, loop
from pipelines.runtime.config.loading import changed, load_recipe
from pipelines.runtime.storage.checkpoints import Checkpoints


def frozen_recipe(start, shards, storage):
    words = [f"model.init={start}", f"data.path={shards}", f"storage={storage}", "name=run", "train.batch_size=8"]
    return load_recipe("finetune", [*words, "train.epochs=3", "train.ema=0.5", "train.freeze_backbone=true"])


def interrupt_after_a_checkpoint(recipe, is_of_0_2=False):
    def save_and_stop(*arguments, save=Checkpoints.save):
        save(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", save_and_stop)
        if is_of_0_2:  # whose checkpoints hold every weight
            patch.setattr(loop, "frozen_parameters", lambda model: {})
        train_here(recipe)


@pytest.fixture(scope="module")
def straight(finished_run, shards, tmp_path_factory):
    storage = tmp_path_factory.mktemp("frozen")
    train_here(frozen_recipe(finished_run, shards, storage))
    return storage / "run"


def test_the_storage_holds_the_backbone_once(straight):
    files = straight.parent.rglob("*.safetensors")
    with_backbone = [file for file in files if any("stem." in key for key in safetensors.torch.load_file(file))]
    assert len(with_backbone) == 2 and all(
        file.samefile(straight / "model/model.safetensors") for file in with_backbone
    )
    assert checkpoint.model_weights(max(straight.glob("checkpoints/*/state.*")).read_bytes()).keys() == {
        "head.weight",
        "head.bias",
    }


@pytest.mark.parametrize("is_of_0_2", [False, True])
def test_it_continues_exactly_without_the_model_that_it_started_from(
    straight, finished_run, shards, tmp_path, is_of_0_2
):
    start = shutil.copytree(finished_run / "model", tmp_path / "start")
    recipe = frozen_recipe(start, shards, tmp_path)
    interrupt_after_a_checkpoint(recipe, is_of_0_2)
    shutil.rmtree(start)
    train_here(recipe)
    torch.testing.assert_close(couplformer.load(tmp_path / "run").state_dict(), weights(straight), rtol=0, atol=0)


def test_it_does_not_continue_on_other_frozen_weights(finished_run, shards, tmp_path):
    recipe = changed(frozen_recipe(finished_run, shards, tmp_path), {"ray.max_failures": 0})
    interrupt_after_a_checkpoint(recipe)
    stored = safetensors.torch.load((tmp_path / "run/init.safetensors").read_bytes())
    stored["stem.proj.weight"] += 1
    safetensors.torch.save_file(stored, tmp_path / "run/init.safetensors")
    with pytest.raises(CouplformerError, match="no longer those that this run began with"):
        train_here(recipe)
