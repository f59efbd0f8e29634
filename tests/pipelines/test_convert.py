"""`couplformer convert`."""

import json

import pytest
import torch
from making import train_here, weights
from shapes import coco_layout
from swins import CLASSES, NAME, register_swin

import couplformer
from data_prep.files import Location
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.training import conversion


@pytest.fixture(autouse=True)
def _swin(tmp_path):
    register_swin(tmp_path / "swin.safetensors")


def test_a_converted_model_is_a_model_for_every_command(cli, photos, shards, tmp_path):
    status, out, _ = cli("convert", NAME, "--out", "made", "--json")
    assert status == 0 and json.loads(out)["attention"] == ["coupled", "coupled", "full"]
    assert couplformer.load("made").config.classes == CLASSES
    assert json.loads(cli("evaluate", "made", "--data", shards, "--json")[1])["count"] == 15
    assert cli("predict", "made", photos / "test/red/0.png")[0] == 0
    assert cli("analyze", "made", "--data", shards, "--out", "analysis")[0] == 0
    assert json.loads(cli("export", "made", "--out", "made.onnx", "--json")[1])["max_difference"] < 1e-4

    before = weights(tmp_path, "made")
    status, _, error = cli("convert", NAME, "--out", "made", "--coupled", "1")
    assert status == 2 and "already holds" in error and weights(tmp_path, "made").keys() == before.keys()


def test_a_detector_starts_from_a_converted_model(cli, tmp_path):
    cli("convert", NAME, "--out", "made")
    words = [f"data.path={coco_layout(tmp_path / 'coco')}", f"storage={tmp_path}", "name=run", "data.image_size=64"]
    words += ["model.init=made", "detection.channels=8", "detection.proposals=10", "train.freeze_backbone=true"]
    train_here(load_recipe("coco", [*words, "train.max_steps=1", "train.batch_size=2"]))
    for name in ("stages.0.blocks.0.attn.row_bias", "stages.2.blocks.0.attn.cell_bias"):
        assert torch.equal(weights(tmp_path / "run")[f"backbone.body.{name}"], weights(tmp_path, "made")[name])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([NAME, "--coupled", "4"], "has 3 stages"),
        ([NAME, "--steps", "5"], "need --images"),
        ([NAME, "--images", "absent"], "absent does not exist"),
        (["swin_tiny"], "no model called"),
        (["vit_tiny_patch16_224"], "only a Swin"),
    ],
)
def test_convert_refuses(cli, tmp_path, words, message):
    status, _, error = cli("convert", *words, "--out", "made")
    assert status == 2 and message in error and not (tmp_path / "made").exists()


def test_an_interrupted_fit_continues_to_the_same_model(cli, photos, tmp_path, monkeypatch):
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    monkeypatch.setattr(conversion._Batches, "steps_per_epoch", 2)
    command = ["convert", NAME, "--images", photos, "broken.jpg", "--block-steps", "2", "--steps", "4", "--json"]
    status, out, error = cli(*command, "--out", "straight")
    assert status == 0 and json.loads(out)["held_out"] == 3 and "broken.jpg cannot be read" in error

    save = conversion._Reporter.save

    def save_and_stop(*given):
        save(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(conversion._Reporter, "save", save_and_stop)
        assert cli(*command, "--out", "resumed")[0] == 130
    assert cli(*command, "--out", "resumed", "--images", photos / "train")[0] == 2
    assert "Continuing from step 2" in cli(*command, "--out", "resumed")[2]
    torch.testing.assert_close(weights(tmp_path, "resumed"), weights(tmp_path, "straight"), rtol=0, atol=0)
    assert weights(tmp_path, "resumed")["stages.0.blocks.0.attn.gain"].abs().min() > 0
    names = {file.name for file in (tmp_path / "resumed").iterdir()}
    assert names == {"config.json", "model.safetensors", "corrections.safetensors"}


@pytest.mark.parametrize("last_file", ["model.safetensors", "config.json"])
def test_a_command_that_was_killed_while_it_wrote_can_be_repeated(cli, tmp_path, monkeypatch, last_file):
    write = Location.write

    def write_or_die(file, *given):
        if file.name == last_file:
            (file.parent / f".{'0' * 32}.partial").path.write_bytes(b"half")
            raise KeyboardInterrupt
        write(file, *given)

    with monkeypatch.context() as patch:
        patch.setattr(Location, "write", write_or_die)
        assert cli("convert", NAME, "--out", "made")[0] == 130
    assert cli("convert", NAME, "--out", "made")[0] == 0
    assert {file.name for file in (tmp_path / "made").iterdir()} == {"config.json", "model.safetensors"}
    assert couplformer.load("made").config.classes == CLASSES


def test_a_model_is_replaced_only_when_asked(cli, photos, tmp_path):
    assert cli("convert", NAME, "--images", photos, "--block-steps", "1", "--steps", "0", "--out", "made")[0] == 0
    (tmp_path / "made/notes.txt").write_text("mine")
    assert "pass --overwrite" in cli("convert", NAME, "--out", "made")[2]
    assert cli("convert", NAME, "--out", "made", "--overwrite")[0] == 0
    assert {file.name for file in (tmp_path / "made").iterdir()} == {"config.json", "model.safetensors", "notes.txt"}


def test_a_fit_goes_on_from_a_finished_one(cli, photos, tmp_path):
    command = ["convert", NAME, "--images", photos]
    assert cli(*command, "--block-steps", "2", "--steps", "0", "--out", "first")[0] == 0
    assert cli(*command, "--refine", "first", "--steps", "0", "--out", "same")[0] == 0
    assert weights(tmp_path, "first")["stages.0.blocks.0.attn.gain"].abs().min() > 0
    torch.testing.assert_close(weights(tmp_path, "same"), weights(tmp_path, "first"), rtol=0, atol=1e-4)
    assert "has no corrections.safetensors" in cli(*command, "--refine", photos, "--out", "other")[2]


def test_a_fit_of_the_mean_merge_can_start_from_one_of_concat(cli, photos, tmp_path):
    command = ["convert", NAME, "--images", photos, "--steps", "0"]
    assert cli(*command, "--block-steps", "1", "--out", "first")[0] == 0
    assert cli(*command, "--merge", "mean", "--refine", "first", "--out", "second")[0] == 0
    assert couplformer.load("second").stages[0].blocks[0].attn.merge == "mean"
    torch.testing.assert_close(weights(tmp_path, "second"), weights(tmp_path, "first"), rtol=0, atol=1e-4)
