"""`Predictor` and the commands run an optimised copy, and nobody can tell it from the model."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
from making import class_folders, picture
from model_pairs import needs_kernels
from small_models import CLASSIFIER, CONFIGS, saved
from torch import nn

import couplformer
from couplformer.backends.cpu import library
from couplformer.backends.cpu.packed import PackedLinear
from couplformer.prediction.fast_form import fast_form
from couplformer.saved import build

pytestmark = needs_kernels
IMAGE = picture((200, 90, 30), (40, 72))


@pytest.fixture
def packed_blocks(monkeypatch):
    """A list that grows whenever a packed layer runs."""
    calls, struct = [], PackedLinear.struct
    monkeypatch.setattr(PackedLinear, "struct", lambda layer: calls.append(1) or struct(layer))
    return calls


@pytest.fixture
def model(tmp_path):
    return couplformer.load(saved(CLASSIFIER, tmp_path / "model"))


@pytest.mark.parametrize("kind", ["classification", "multilabel", "detection", "segmentation"])
def test_each_task_runs_packed_and_answers_as_without_kernels(kind, tmp_path, packed_blocks, monkeypatch):
    predictor = couplformer.Predictor(saved(CONFIGS[kind], tmp_path / "model"), device="cpu", min_score=0)

    def scores():
        answer = predictor(IMAGE)
        if kind == "detection":
            return [one.score for one in answer.objects]
        if kind == "segmentation":
            return [one.share for one in answer.classes]
        return list(answer.scores.values()) if kind == "multilabel" else [one.score for one in answer.top]

    uses = [scores, lambda: predictor.embed(IMAGE)]
    if kind == "classification":
        uses.append(lambda: predictor.explain(IMAGE).heat)
    for use in uses:
        monkeypatch.setenv("COUPLFORMER_KERNELS", "0")
        expected = use()
        assert not packed_blocks
        monkeypatch.delenv("COUPLFORMER_KERNELS")
        np.testing.assert_allclose(use(), expected, atol=1e-3 if kind == "segmentation" else 1e-4)
        assert packed_blocks
        packed_blocks.clear()
    assert predictor.model.state_dict()


@pytest.mark.parametrize("words", [["predict"], ["predict", "--out", "out.parquet"], ["evaluate", "--data"]])
def test_the_commands_run_packed(cli, tmp_path, packed_blocks, words):
    model, source = saved(CLASSIFIER, tmp_path / "model"), class_folders(tmp_path / "new", 2, ["a", "b"])
    assert cli(words[0], model, "--device", "cpu", *words[1:], source)[0] == 0
    assert packed_blocks


def first_block(model):
    return model.stages[0].blocks[0]


CHANGES = {
    "new weights": lambda model: model.load_state_dict(build(CLASSIFIER).state_dict()),
    "one row": lambda model: first_block(model).mlp.fc2.weight.detach()[-1].add_(1),
    "through data": lambda model: first_block(model).mlp.fc2.weight.data.mul_(50),
    "other data": lambda model: setattr(model.head.bias, "data", torch.tensor([0.0, 0.0, 1.0])),
    "a parameter": lambda model: setattr(model.head, "bias", nn.Parameter(torch.tensor([0.0, 0.0, 1.0]))),
    "a layer": lambda model: setattr(model, "norm", nn.Identity().eval()),
    "an attribute": lambda model: setattr(first_block(model).norm2, "eps", 1e3),
    "a hook": lambda model: first_block(model).mlp.register_forward_hook(lambda *given: 50 * given[2]),
}


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_changes_the_next_answer(model, tmp_path, change, is_given):
    predictor = couplformer.Predictor(model if is_given else tmp_path / "model", device="cpu")
    before = predictor(IMAGE).score
    model = model if is_given else predictor.model
    CHANGES[change](model)
    expected = model(torch.from_numpy(model.config.preprocessing(IMAGE))[None]).softmax(1).max().item()
    assert predictor(IMAGE).score == pytest.approx(expected, abs=1e-6) != before


def test_a_hook_and_a_users_layer_keep_what_they_see(model):
    class Keeper(nn.Module):
        def forward(self, x):
            self.seen = x
            return x

        def hook(self, module, inputs, output):
            self.seen = output

    keeper = Keeper()
    with model.norm.register_forward_hook(keeper.hook):
        couplformer.Predictor(model)([IMAGE] * 2)
    assert len(keeper.seen) == 2 and fast_form(model) is not model
    model.head_drop = keeper
    couplformer.Predictor(model)([IMAGE] * 3)
    assert len(keeper.seen) == 3


def test_a_chosen_back_end_or_form_is_kept(model):
    rounded = couplformer.optimize_for_inference(model, int8=True)
    assert fast_form(rounded) is rounded
    with torch.autocast("cpu"):
        assert fast_form(model) is model
    model.set_implementation("plain")
    assert fast_form(model) is model


def test_the_copy_is_made_once_and_is_freed_with_its_model(tmp_path):
    with torch.inference_mode():
        model = couplformer.load(saved(CLASSIFIER, tmp_path / "model"))
        copied = weakref.ref(fast_form(model))
    couplformer.Predictor(model, top=1)(IMAGE)
    assert fast_form(model) is copied() is not model
    del model
    gc.collect()
    assert copied() is None


def test_another_architecture_builds_no_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("COUPLFORMER_CACHE", str(tmp_path / "cache"))
    library._library.cache_clear()
    assert couplformer.Predictor(saved(CONFIGS["resnet"], tmp_path / "model"))(IMAGE).label
    assert not (tmp_path / "cache").exists()


def test_streams_give_the_rows_of_one_thread_and_restore_its_settings(cli, tmp_path, monkeypatch):
    model, source = saved(CLASSIFIER, tmp_path / "model"), class_folders(tmp_path / "new", 11, ["a", "b"])
    (source / "a/broken.png").write_bytes(b"text")
    monkeypatch.setattr("pipelines.predicting.in_process.local_cpus", lambda: 2)
    usual, rows = torch.get_num_threads(), {}
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            rows[threads] = json.loads(cli("predict", model, source, "--batch-size", 8, "--json")[1])
            assert torch.get_num_threads() == threads and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_num_threads(usual)
    assert len(rows[1]) == 23
    for alone, streamed in zip(rows[1], rows[2], strict=True):
        assert (alone["image"], alone.get("error")) == (streamed["image"], streamed.get("error"))
        assert alone.get("score") == pytest.approx(streamed.get("score"), abs=1e-6)
