import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import picture
from PIL import Image
from training import Noise, Record, fit, make_trainer

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config
from couplformer.tasks.classification import Classification
from couplformer.tasks.normalise import Normalise
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.transfer import starting_weights
from couplformer_settings.training import AugmentSettings

SIDES = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(SIDES, SIDES, st.sampled_from(["pad", "squash"]), st.sampled_from([1, 3]))
def test_training_evaluation_and_prediction_see_the_same_whole_picture(size, given_size, fit, channels):
    preprocessing, image = Preprocessing(size, (0.4,) * channels, (0.2,) * channels, fit=fit), picture(size=given_size)
    for transform in (
        TrainingTransform(AugmentSettings(crop=False, flip=False), preprocessing, 0),
        EvaluationTransform(preprocessing),
    ):
        batch = transform([image], np.zeros(1, np.int64), np.zeros(1, np.int64))
        np.testing.assert_allclose(Normalise(preprocessing)(batch["images"])[0], preprocessing(image), atol=1e-5)


def test_padding_keeps_the_corners_and_the_shape():
    image = Image.new("RGB", (400, 50), "black")
    for left in (0, 392):
        image.paste("white", (left, 0, left + 8, 8))
    seen = Preprocessing((60, 100), (0.4,) * 3, (0.2,) * 3, fit="pad")(image)[0]
    assert np.flatnonzero(np.abs(seen).max(1) > 0.01).tolist() == list(range(24, 36))
    assert seen[24, 0] > 2 and seen[24, 99] > 2


def started(source, target):
    preprocessing = Preprocessing((32, 32), (0.5,) * 3, (0.5,) * 3)
    attach_config(source, ModelConfig("", {}, preprocessing, ["a", "b"]))
    target.load_state_dict(starting_weights(source, target, source.config))
    return target.eval()


@pytest.mark.parametrize("name", ["test_resnet", "couplformer_micro"])
@pytest.mark.parametrize("channels", [(3, 1), (1, 3)])
def test_with_other_channels_a_grey_image_gives_the_same_logits(name, channels):
    source, target = (timm.create_model(name, in_chans=count, num_classes=2).eval() for count in channels)
    grey = torch.randn(2, 1, 32, 32)
    ours, theirs = started(source, target)(grey.repeat(1, channels[1], 1, 1)), source(grey.repeat(1, channels[0], 1, 1))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_a_fixed_size_model_starts_at_another_size():
    source, target = (timm.create_model("test_vit", img_size=size, num_classes=2) for size in (32, (16, 64)))
    assert started(source, target)(torch.zeros(1, 3, 16, 64)).shape == (1, 2)
    assert torch.equal(source.pos_embed[:, 0], target.pos_embed[:, 0]) and source.pos_embed.shape[1] == 5


@pytest.mark.parametrize("size", [(448, 448), (128, 512)])
def test_a_swin_starts_at_another_size(size):
    shape = {"embed_dim": 24, "depths": (2, 1, 1, 1), "num_classes": 2}
    source, target = (timm.create_model("swin_tiny_patch4_window7_224", img_size=s, **shape) for s in (224, size))
    assert started(source, target)(torch.zeros(1, 3, *size)).shape == (1, 2)
    assert torch.equal(*(model.layers[0].blocks[0].attn.relative_position_bias_table for model in (source, target)))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_frozen_backbone_keeps_its_weights_and_its_statistics(optimizer):
    model = timm.create_model("test_resnet", num_classes=10)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    fit(make_trainer(model=model, freeze_backbone=True, optimizer=optimizer))
    assert {key for key, value in model.state_dict().items() if not value.equal(before[key])} == {
        "fc.weight",
        "fc.bias",
    }


def test_each_layer_learns_more_slowly_than_the_next():
    trainer = make_trainer(layer_decay=0.5, weight_decay=0, clip_grad=None)
    model = trainer.model
    weights = [model.stem.proj.weight, *(block.mlp.fc1.weight for block in model.stages[0].blocks), model.head.weight]
    before = [weight.clone() for weight in weights]
    trainer.train_step(next(Noise().between(0, 1)), 1e-2)
    moved = [(new - old).abs().max().item() for new, old in zip(weights, before, strict=True)]
    assert moved == pytest.approx([1e-2 / 8, 1e-2 / 4, 1e-2 / 2, 1e-2], rel=0.01)  # Adam's first step is its rate


def test_class_weights_follow_each_label_of_a_mixed_image():
    logits, images = torch.randn(2, 2), torch.zeros(2, 1, 1, 3, dtype=torch.uint8)
    task = Classification(None, Preprocessing((1, 1), (0.0,) * 3, (1.0,) * 3), class_weights=[1, 10])
    batch = {"labels": torch.tensor([0, 1]), "other_labels": torch.tensor([1, 0]), "weights": torch.tensor([0.75, 1])}
    losses = -logits.log_softmax(1)
    expected = 0.75 * losses[0, 0] + 2.5 * losses[0, 1] + 10 * losses[1, 1]
    torch.testing.assert_close(task.loss(lambda _: logits, batch | {"images": images}), expected)


def scripted(values, **settings):
    trainer = make_trainer(epochs=len(values), keep_best="made_up", **settings)
    trainer.probe = lambda _: {"made_up": values[trainer.step // Noise.steps_per_epoch - 1], "eval_loss": 1}
    return trainer


@pytest.mark.parametrize("mode, sign", [("auto", 1), ("min", -1)])
@pytest.mark.parametrize("resumed_at", [4, 12, 16])
def test_the_best_model_and_the_patience_survive_a_restart(mode, sign, resumed_at):
    values = [sign * value for value in (1, 3, 3, float("nan"), 9, 9)]
    straight, resumed, at_best = (scripted(values, patience=2, best_mode=mode) for _ in range(3))
    record = fit(straight)
    resumed.restore(record.states[resumed_at])
    resumed.fit(Noise(), None, Record())
    at_best.restore(record.states[8])
    for trainer in (straight, resumed):
        assert (trainer.step, trainer.best.step, trainer.is_out_of_patience) == (16, 8, True)
        torch.testing.assert_close(trainer.best.weights, dict(at_best.model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("resumed_at", [4, 8, 12])
def test_of_equal_scores_the_lower_loss_wins_but_buys_no_patience(resumed_at):
    losses = [0.9, 0.5, 0.7, 0.6, 0.1]
    straight, resumed = (scripted(losses, patience=3) for _ in range(2))
    for trainer in (straight, resumed):
        trainer.probe = lambda model, loss=trainer.probe: {"made_up": 1, "eval_loss": loss(model)["made_up"]}
    resumed.restore(fit(straight).states[resumed_at])
    resumed.fit(Noise(), None, Record())
    assert [(trainer.step, trainer.best.step) for trainer in (straight, resumed)] == [(16, 8)] * 2
