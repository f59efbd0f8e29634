"""Which back end a run takes, and why."""

from dataclasses import dataclass, field

import pytest
import timm
import torch
from training import fit, make_trainer

from couplformer import CouplformerError, backends
from couplformer.benchmark.counting import kept_for_backward
from couplformer.training import backend_choice
from couplformer.training.backend_choice import Step, apply_backend
from couplformer.training.world import World

CPU = torch.device("cpu")


@dataclass(frozen=True)
class WithOtherRank(World):
    answers: list = field(default_factory=list)

    def share(self, value):
        return [value, self.answers.pop(0)]


@pytest.fixture
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "native_choices", lambda device: (backends.TRITON, backends.PLAIN))
    monkeypatch.setattr(backends.TRITON, "declines", lambda x: None)
    monkeypatch.setattr(backend_choice, "_device_memory", lambda device: 8 << 30)


def implementations(model):
    return {part.implementation for part in model.modules() if hasattr(part, "implementation")}


@pytest.mark.parametrize(
    ("settings", "name", "reason"),
    [
        ({"backend": "eager"}, "lean", "is eager"),
        ({"backend": "plain"}, "plain", "names it"),
        ({"precision": "bf16"}, "lean", "only in float32"),
    ],
)
def test_a_run_on_a_cpu_knows_its_back_end(settings, name, reason):
    choice = make_trainer(**settings).backend
    assert choice.name == name and reason in choice.reason


def test_a_back_end_that_was_named_fails_instead_of_falling_back(monkeypatch):
    with pytest.raises(CouplformerError, match="cpu back end cannot be used.*float32.*train.backend=auto"):
        make_trainer(backend="cpu", precision="bf16")
    monkeypatch.setenv("COUPLFORMER_KERNELS", "0")
    with pytest.raises(CouplformerError, match="triton back end cannot be used: COUPLFORMER_KERNELS is 0"):
        make_trainer(backend="triton")
    with pytest.raises(CouplformerError, match="no standard Couplformer block"):
        make_trainer(model=timm.create_model("test_vit"), backend="triton")


@pytest.mark.parametrize(("backend", "stems"), [("auto", "native"), ("plain", "plain"), ("eager", "plain")])
def test_the_choice_reaches_the_stem_of_a_model_without_blocks(backend, stems):
    trainer = make_trainer(model=timm.create_model("whitened_resnet", dim=8), backend=backend)
    assert trainer.model.stem.implementation == stems
    assert ("our CPU kernels" in trainer.backend.reason) == (stems == "native")


def test_one_ranks_failure_moves_every_rank_to_the_plain_form(like_a_gpu):
    model = timm.create_model("couplformer_micro")
    assert apply_backend(model, "auto", Step(torch.bfloat16), WithOtherRank(CPU, answers=[None])).name == "triton"
    world = WithOtherRank(CPU, answers=["its card is too old", False])
    choice = apply_backend(model, "auto", Step(torch.bfloat16), world)
    assert choice.name == "plain" and "on worker 1, its card is too old" in choice.reason
    assert implementations(model) == {"plain"}


@pytest.mark.parametrize(
    ("images", "other_is_short", "name"), [(8, False, "plain"), (256, False, "lean"), (8, True, "lean")]
)
def test_the_lean_form_is_taken_only_when_memory_calls_for_it(like_a_gpu, images, other_is_short, name):
    model = timm.create_model("couplformer_tiny", depths=[2, 2, 2, 1])
    step = Step(torch.bfloat16, pixels=images * 224 * 224)
    assert apply_backend(model, "eager", step, WithOtherRank(CPU, answers=[other_is_short])).name == name
    assert implementations(model) == {name}


@pytest.mark.parametrize("merge", ["pool", "concat"])
def test_the_estimate_of_the_plain_forms_memory_is_near(merge):
    model = timm.create_model("couplformer_tiny", merge=merge)
    model.set_implementation("plain")
    kept = kept_for_backward(model, torch.randn(1, 3, 128, 128))
    assert backend_choice.kept_by_plain(model, Step(torch.float32, pixels=128 * 128)) == pytest.approx(kept, rel=0.2)


def test_a_run_continues_on_another_back_end():
    first = fit(make_trainer(backend="plain"))
    second = make_trainer()
    second.restore(first.states[4])
    assert fit(second).metrics[8]["loss"] == pytest.approx(first.metrics[8]["loss"], rel=1e-4)
