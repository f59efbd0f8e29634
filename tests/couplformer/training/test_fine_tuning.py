"""A frozen backbone, layer decay and class weights."""

import pytest
import timm
import torch
from training import Noise, fit, make_trainer

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import Classification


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
