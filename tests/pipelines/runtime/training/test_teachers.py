"""Runs that learn from a teacher."""

import json
import shutil

import pytest
import torch
from making import small_recipe, train_here, weights
from swins import NAME, register_swin

from data_prep.files import Location
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage import journal
from pipelines.runtime.storage.run_folder import Checkpoints


@pytest.fixture(autouse=True)
def _swin(tmp_path):
    register_swin(tmp_path / "swin.safetensors")


def test_a_student_learns_the_teachers_classes_from_unlabelled_images(cli, finished_run, photos, shards, tmp_path):
    assert cli("prepare", photos / "train", "--out", "loose", "--layout", "unlabelled")[0] == 0
    words = [f"distill.teacher={finished_run}", "distill.labels=0", "distill.features=1", "train.epochs=6", "seed=5"]
    result = train_here(small_recipe(tmp_path / "loose", tmp_path / "runs", *words))
    run = tmp_path / "runs/run"
    assert result["top1"] == 100 and json.loads(cli("evaluate", run, "--data", shards, "--json")[1])["top1"] == 100
    metrics = journal.entries_after(Location.of(run), 0)[0]["metrics"]
    assert {key for key in metrics if key.startswith("loss/")} == {"loss/logits", "loss/features"}
    assert [file.name for file in (run / "teacher").iterdir()] == ["config.json"]


def test_a_run_continues_exactly_after_its_teacher_is_gone(finished_run, shards, tmp_path, monkeypatch):
    teacher = shutil.copytree(finished_run / "model", tmp_path / "teacher")
    words = [f"distill.teacher={teacher}", "distill.features=1", "train.ema=0.9", "model.dim=8"]
    train_here(small_recipe(shards, tmp_path, *words, "name=straight"))
    save = Checkpoints.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Checkpoints, "save", lambda *given: save(*given) or 1 / 0)
        train_here(small_recipe(shards, tmp_path, *words))
    shutil.rmtree(teacher)
    for _ in range(2):  # the second time it has finished
        train_here(small_recipe(shards, tmp_path, *words))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["distill.features=1"], "need distill.teacher"),
        ([f"distill.teacher={NAME}", "distill.logits=0"], "nothing is learned"),
        ([f"distill.teacher={NAME}", "distill.labels=0", "data.balanced=true"], "need labels"),
        ([f"distill.teacher={NAME}", "distill.labels=0", "distill.logits=0", "distill.features=1"], "nothing would"),
        ([f"distill.teacher={NAME}", "distill.labels=0", "train.threshold=0.3"], "is for two classes"),
        (["distill.teacher=/no/such/run"], "not a finished run"),
        ([f"distill.teacher={NAME}", "task=detection"], "does not apply"),
    ],
)
def test_a_wrong_teacher_is_refused_before_a_run_is_made(shards, tmp_path, words, message):
    with pytest.raises(UsageError, match=message):
        train_here(small_recipe(shards, tmp_path, *words))
    assert not (tmp_path / "run").exists()
