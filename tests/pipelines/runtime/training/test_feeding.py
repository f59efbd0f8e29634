import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from making import COLOURS, picture, small_recipe, train_here, weights

from couplformer.preprocessing import Preprocessing
from couplformer.training.device import jpeg
from data_prep.dataset import PreparedSet
from data_prep.loader import TrainingBatches
from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs import shared_memory
from pipelines.runtime.training import feeding
from pipelines.runtime.training.plan import check_model, outline

AUGMENTED = ["augment.crop=resized", "augment.rand_augment=true", "augment.erase=true", "augment.mixup=true"]
ON_DEVICE = [*AUGMENTED, "data.decode=device", "data.shuffle_window=8", "train.epochs=2", "model.drop_path_rate=0.2"]


def test_a_run_on_the_device_path_continues_bit_for_bit_with_other_loaders(tmp_path, monkeypatch):
    for name, colour in COLOURS.items():
        (folder := tmp_path / "source" / name).mkdir(parents=True)
        for number in range(12):
            picture(colour, (20 + number, 24), number).save(folder / f"{number}.{'jpg' if number else 'png'}")
    prepare(tmp_path / "source", data := tmp_path / "shards", PrepareOptions(holdout=0))
    decoded, windows, decode_all, between = [], set(), jpeg.decode_all, TrainingBatches.between
    monkeypatch.setattr(jpeg, "decode_all", lambda files, device: decoded.extend(files) or decode_all(files, device))
    monkeypatch.setattr(TrainingBatches, "between", lambda self, *at: windows.add(self.window) or between(self, *at))

    train_here(small_recipe(data, tmp_path, *ON_DEVICE))
    expected, first = weights(run := tmp_path / "run"), len(decoded)
    assert first > 50 and windows == {8}
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    shutil.rmtree(run / "model")
    (run / "result.json").unlink()
    train_here(small_recipe(data, tmp_path, *ON_DEVICE, "data.loader_workers=1"))
    torch.testing.assert_close(weights(run), expected, rtol=0, atol=0)
    assert first < len(decoded) < 1.7 * first


def test_tasks_and_data_without_the_device_path_refuse_the_key(shards, tmp_path):
    with pytest.raises(UsageError, match="data.decode does not apply to task=segmentation"):
        check_model(small_recipe(shards, tmp_path, "task=segmentation", "data.decode=device"))
    with pytest.raises(UsageError, match="data.decode=device takes 8-bit RGB images"):
        outline(
            small_recipe(shards, tmp_path, "data.decode=device"), replace(PreparedSet(shards).manifest, depth="float")
        )


@pytest.mark.parametrize(
    ("device", "card", "crop", "expected"),
    [
        ("cuda", (9, 0), "resized", True),
        ("cuda", (8, 6), "resized", False),
        ("cuda", (9, 0), "pad", False),
        ("cpu", None, "resized", False),
    ],
)
def test_auto_takes_a_gpu_that_has_a_jpeg_decoder_and_can_make_the_crops(device, card, crop, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    recipe = load_recipe("imagenet", [f"augment.crop={crop}"])
    preprocessing = Preprocessing((224, 224), (0.5,) * 3, (0.5,) * 3)
    assert feeding._asks_for_device(recipe, preprocessing, torch.device(device)) == expected


def test_loader_processes_are_fitted_into_shared_memory(monkeypatch, tmp_path, caplog):
    batch = 128 * 224 * 224 * 3
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(shared_memory, "SHARED_MEMORY", str(tmp_path))
    disk = SimpleNamespace(free=8 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    assert shared_memory.fitting_processes(11, batch, is_asked=True) == 11 and not caplog.text

    disk.free = 4 << 30
    assert (
        shared_memory.fitting_processes(11, batch, is_asked=False) == 5
        and "5 loader processes in place of" in caplog.text
    )
    with pytest.raises(UsageError, match="has 4,096 MiB free, .* need 7,350 MiB.* data.loader_workers=5"):
        shared_memory.fitting_processes(11, batch, is_asked=True)
    disk.free = 64 << 20  # Docker's default
    with pytest.raises(UsageError, match="--shm-size"):
        shared_memory.fitting_processes(11, batch, is_asked=False)
    assert shared_memory.fitting_processes(0, batch, is_asked=True) == 0
    assert shared_memory.fitting_processes(11, batch, is_asked=False, may_be_none=True) == 0
