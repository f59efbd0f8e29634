import json
import shutil

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import picture

import couplformer
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config
from couplformer.tasks.normalise import Normalise


def test_a_run_and_its_model_folder_load_alike(finished_run):
    first, second = couplformer.load(finished_run), couplformer.load(str(finished_run / "model"))
    assert not first.training and first.config.classes == ["blue", "green", "red"]
    assert first.config.arguments["merge"] == "pool"  # defaults are stored too
    assert timm.data.resolve_data_config(model=first)["input_size"] == (3, 16, 16)
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(format_version=99), "format 99"),
        (lambda config: config.pop("classes"), "not the configuration"),
        (lambda config: config.update(name="hf-hub:someone/model"), "no model called"),
        (lambda config: config["arguments"].update(checkpoint_path="x.pkl"), "checkpoint_path"),
        (lambda config: config["arguments"].update(depths=[3]), "cannot be loaded"),
    ],
)
def test_a_changed_configuration_is_refused(finished_run, tmp_path, edit, message):
    file = shutil.copytree(finished_run / "model", tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    edit(config)
    file.write_text(json.dumps(config))
    with pytest.raises(couplformer.CouplformerError, match=message):
        couplformer.load(file.parent)


@given(st.integers(9, 90), st.integers(9, 90), st.sampled_from([1.0, 0.875, 0.95]), st.sampled_from(["crop", "squash"]))
def test_preprocessing_equals_timms(width, height, crop_pct, fit):
    image, statistics = picture(size=(width, height)), {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    ours = Preprocessing((24, 24), crop_pct=crop_pct, fit=fit, **statistics)
    mode = "center" if fit == "crop" else fit
    theirs = timm.data.create_transform(24, interpolation="bicubic", crop_pct=crop_pct, crop_mode=mode, **statistics)
    torch.testing.assert_close(torch.from_numpy(ours(image)), theirs(image))
    on_device = Normalise(ours)(torch.from_numpy(np.array(ours.frame(image)))[None])
    torch.testing.assert_close(on_device[0], theirs(image))


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_timm_is_told_how_the_model_frames_a_picture(fit):
    preprocessing, image = Preprocessing((24, 24), (0.4,) * 3, (0.2,) * 3, fit=fit), picture(size=(24, 12))
    model = attach_config(timm.create_model("resnet18"), ModelConfig("resnet18", {}, preprocessing, ["a", "b"]))
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(model=model, use_test_size=True))
    torch.testing.assert_close(torch.from_numpy(preprocessing(image)), theirs(image))
