"""Training steps on CUDA's own code. tests/test_null_gpu.py runs this file under the null driver."""

import logging
import tempfile
from pathlib import Path

import null_gpu
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from couplformer import saved
from couplformer.backends import parity
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification.distillation import Distillation
from couplformer.tasks.classification.training import Classification
from couplformer.tasks.detection.model import Detector
from couplformer.tasks.detection.training import Detection
from couplformer.tasks.multilabel.training import MultiLabel
from couplformer.tasks.segmentation.model import Segmenter
from couplformer.tasks.segmentation.training import Segmentation
from couplformer.training import replay
from couplformer.training.device.assembly import assemble
from couplformer.training.device.kit import KitTransform
from couplformer.training.loop import Trainer
from couplformer.training.user_loss import user_loss
from couplformer.training.world import World
from couplformer_settings.training import AugmentSettings, DistillSettings, TrainSettings

# The second card, where anything that assumes the first one shows.
DEVICE = torch.device("cuda", 1)
torch.cuda.set_device(DEVICE)
PREPROCESSING = Preprocessing((32, 32), (0.5,) * 3, (0.25,) * 3)
CLASSES = ["a", "b", "c"]
BATCH = 4
IMAGES = torch.zeros(BATCH, 32, 32, 3, dtype=torch.uint8).pin_memory()
LABELS = torch.zeros(BATCH, dtype=torch.long).pin_memory()
SHAPE = {"depths": 2, "drop_path_rate": 0.1}


@pytest.fixture(autouse=True)
def _on_the_second_card_without_faults():
    with null_gpu.counting() as events:
        yield
    assert not events["faults"]
    assert null_gpu.driver().null_gpu_used_cards() == 0b10


def network(**arguments):
    return timm.create_model("couplformer_micro", num_classes=len(CLASSES), **SHAPE | arguments)


def classification(**arguments):
    task = Classification(network(**arguments), PREPROCESSING, 0.1, classes=CLASSES, class_weights=[1, 2, 3])
    return task, {"images": IMAGES, "labels": LABELS, "other_labels": LABELS, "weights": torch.ones(BATCH).pin_memory()}


def multilabel():
    labels = torch.zeros(BATCH, len(CLASSES)).pin_memory()
    return MultiLabel(network(), PREPROCESSING, CLASSES, None), {"images": IMAGES, "labels": labels}


def distillation():
    student, batch = classification()
    config = saved.ModelConfig("couplformer_micro", SHAPE | {"num_classes": len(CLASSES)}, PREPROCESSING, CLASSES)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in saved.model_files(network(), config).items():
            Path(folder, name).write_bytes(content)
        teacher = saved.load(folder)
    return Distillation(student, teacher, DistillSettings(teacher="its run", features=1.0)), batch


def segmentation():
    config = saved.ModelConfig("couplformer_micro", SHAPE, PREPROCESSING, CLASSES, segmenter={"tile": (32, 32)})
    model = Segmenter("couplformer_micro", SHAPE, len(CLASSES), "upernet", channels=16)
    return Segmentation(model, config, [1, 2, 3]), {"images": IMAGES, "masks": IMAGES[..., 0].contiguous().pin_memory()}


def trainer_of(task, **settings):
    return Trainer(task, TrainSettings(batch_size=BATCH, **settings), World(DEVICE), seed=0)


def steps(trainer, batch, count):
    with null_gpu.counting() as events:
        for _ in range(count):
            trainer.train_step(batch, 1e-3)
    return events


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (classification, {"clip_grad": 1.0, "ema": 0.99, "layer_decay": 0.9}),
        (classification, {"optimizer": "muon", "micro_batch_size": 2, "grad_checkpointing": True}),
        (classification, {"optimizer": "sgd", "momentum": 0, "layer_decay": 0.9}),
        (classification, {"optimizer": "sgd", "precision": "fp16"}),
        (multilabel, {"freeze_backbone": True}),
        (distillation, {}),
        (segmentation, {}),
    ],
)
def test_a_step_never_waits_and_is_then_replayed(make, settings):
    task, batch = make()
    trainer = trainer_of(task, **settings)
    assert trainer.backend.name == "triton"
    steps(trainer, batch, 1)
    ordinary = steps(trainer, batch, 1)
    assert ordinary["triton_launches"] and not ordinary["waits"] + ordinary["pageable_copies"]

    steps(trainer, batch, 1)
    assert trainer.replay.refusal is None
    replayed = steps(trainer, batch, 2)
    assert replayed["replays"] == 2
    assert not replayed["triton_launches"] + replayed["waits"] + replayed["pageable_copies"]


def test_a_detectors_backbone_never_waits_and_its_step_is_not_recorded(caplog):
    model = Detector("couplformer_micro", SHAPE, 2, channels=8, proposals=16, sampled_boxes=8)
    trainer = trainer_of(Detection(model, PREPROCESSING))
    batch = {
        "images": [IMAGES[0], IMAGES[1, :20]],
        "boxes": [torch.tensor([[2.0, 2, 12, 12]])] * 2,
        "labels": [torch.ones(1, dtype=torch.long)] * 2,
        "masks": [IMAGES[:1, ..., 0], IMAGES[:1, :20, :, 0]],
    }
    assert steps(trainer, batch, 3)["triton_launches"]
    assert caplog.text.count("not replayed as a CUDA graph, since the images of a batch differ in size") == 1

    images = torch.zeros(2, 3, 64, 64, device=DEVICE)
    with null_gpu.counting() as events, torch.autocast("cuda", torch.bfloat16):
        sum(level.sum() for level in model.backbone(images, [(32, 32), (20, 32)]).values()).backward()
    assert not events["waits"]


def test_another_shape_is_taken_in_the_ordinary_way_until_it_stays():
    task, batch = classification()
    trainer = trainer_of(task)
    smaller = {name: values[:2] for name, values in batch.items()}
    steps(trainer, batch, 3)
    assert [steps(trainer, each, 1)["replays"] for each in (smaller, batch)] == [0, 1]
    steps(trainer, smaller, 3)
    assert [steps(trainer, each, 1)["replays"] for each in (smaller, batch)] == [1, 0]


def test_a_restored_trainer_records_anew():
    task, batch = classification()
    trainer = trainer_of(task)
    steps(trainer, batch, 3)
    trainer.restore(bytes(trainer.snapshot().file()))
    assert [steps(trainer, batch, 1)["triton_launches"] > 0 for _ in range(3)] == [True, True, False]


def _waiting(monkeypatch, task):
    monkeypatch.setattr(task, "loss", lambda *given, loss=task.loss: loss(*given) + torch.ones(1, device=DEVICE).item())


def _hooked(monkeypatch, task):
    task.model.head.register_forward_hook(lambda *_: None)


def _differing(monkeypatch, task):
    monkeypatch.setattr(replay, "difference", lambda where, *_: parity.Difference(where, 1.0, 0.1))


def _large(monkeypatch, task):
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 40 << 30)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (_waiting, "the step waits for the GPU, at "),
        (_hooked, "code of your own or a hook"),
        (_differing, "differs from an ordinary one: the loss"),
        (_large, "too little memory"),
    ],
)
def test_a_run_that_cannot_record_says_so_once_and_goes_on(spoil, reason, monkeypatch, caplog):
    task, batch = classification()
    spoil(monkeypatch, task)
    trainer = trainer_of(task)
    steps(trainer, batch, 3)
    later = steps(trainer, batch, 4)
    assert later["triton_launches"] and not later["replays"]
    (record,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert reason in record.getMessage()


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"loss": {"class": "torch.nn:CrossEntropyLoss", "reduction": "none"}}, {}),
        ({"optimizer": "torch.optim:RMSprop"}, {}),
        ({}, {"attention": "examples.row_attention:RowAttention"}),
    ],
)
def test_a_step_with_a_users_code_is_never_recorded(settings, arguments):
    task, batch = classification(**arguments)
    task.user_loss = user_loss(settings.get("loss"))
    trainer = trainer_of(task, **settings)
    assert not steps(trainer, batch, 5)["replays"]
    assert "code of your own" in trainer.replay.refusal


def test_a_batch_is_assembled_from_two_pinned_copies():
    settings = AugmentSettings(crop=True, flip=True, rand_augment=True, erase=0.5, mixup=0.8, cutmix=1.0)
    pictures = [Image.new("RGB", (40, 50))] * 32
    kit = KitTransform(settings, PREPROCESSING, 0)(pictures, np.zeros(32, np.int64), np.arange(32)).pin_memory()
    with null_gpu.counting() as events:
        assert assemble(kit, DEVICE)["images"].shape == (32, 32, 32, 3)
    assert (events["pinned_copies"], events["pageable_copies"], events["waits"]) == (2, 0, 0)
