"""The parts of the check that train a small model through the real loop."""

import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import timm
import torch
import torch.distributed as dist
from torch import Tensor, nn

from couplformer import precision
from couplformer.backends import parity
from couplformer.check.processes import FAILED, OK
from couplformer.hardware import choose_device
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import Classification
from couplformer.training.loop import Batch, Trainer
from couplformer.training.world import World

SIDE = 32
CLASSES = 4
BATCH = 32
LEAST_TOP1 = 90  # per cent
MOST_DRIFT = 0.05  # of the distance that the weights travel after the checkpoint; GPUs need not add in a fixed order
# In place of `TrainSettings`, which needs pydantic.
SETTINGS: Any = SimpleNamespace(
    epochs=2,
    max_steps=None,
    batch_size=BATCH,
    micro_batch_size=None,
    optimizer="adamw",
    loss=None,
    schedule="cosine",
    lr=2e-3,
    min_lr=0.0,
    warmup_steps=5,
    lr_drops=None,
    weight_decay=0.05,
    clip_grad=1.0,
    layer_decay=1.0,
    image_scales=None,
    ema=None,
    freeze_backbone=False,
    keep_best=None,
    patience=None,
    precision="auto",
    backend="auto",
    compile=False,
    cuda_graphs=True,
    grad_checkpointing=False,
    log_every=10,
    eval_every=2,
    checkpoint_minutes=math.inf,
)


def short_training(device: torch.device) -> dict[str, Any]:
    """Train on stripes through the real loop, and then train the second half again from its checkpoint.

    On a GPU the first run is replayed as a CUDA graph, and the second is not.
    """
    device = choose_device(str(device))
    torch.backends.cudnn.deterministic = True
    stripes = _Stripes()
    record = _Record()
    straight = _trainer(device)
    straight.fit(stripes, None, record)
    top1 = _top1(straight, stripes.between(1000, 1004))

    resumed = _trainer(device, cuda_graphs=False)
    resumed.restore(record.states[stripes.steps_per_epoch])
    halfway = _weights(resumed.model)
    resumed.fit(stripes, None, _Record())
    final = _weights(straight.model)
    drift = float((_weights(resumed.model) - final).norm() / (final - halfway).norm())
    row = {
        "backend": straight.backend.name,
        "replayed": bool(straight.replay and straight.replay.recording),
        "steps": straight.step,
        "first_loss": record.losses[0],
        "last_loss": record.losses[-1],
        "top1": top1,
        "drift_after_resume": drift,
    }
    if straight.replay and straight.replay.refusal:
        return {"rows": [row], "status": FAILED, "error": f"no step was replayed, since {straight.replay.refusal}"}
    return {"rows": [row], "status": OK if top1 >= LEAST_TOP1 and drift <= MOST_DRIFT else FAILED}


def two_ranks(devices: list[torch.device]) -> dict[str, Any]:
    """Take a few steps with DDP on two devices, and the same steps on one."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_as_rank, (devices, Path(folder)), nprocs=2)
        first, second = (torch.load(Path(folder) / str(rank)) for rank in range(2))
    alone = _change_in_weights(choose_device(str(devices[0])))
    drift = parity.difference("", first, alone, MOST_DRIFT)
    row = {"devices": " and ".join(map(str, devices)), "ranks_agree": first.equal(second), "drift": drift.size}
    return {"rows": [row], "status": OK if row["ranks_agree"] and drift.is_close else FAILED}


def _as_rank(rank: int, devices: list[torch.device], folder: Path) -> None:
    device = choose_device(str(devices[rank]))
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}  # both ranks are on this machine
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", f"file://{folder}/group", rank=rank, world_size=2
    )
    torch.save(_change_in_weights(device), folder / str(rank))
    dist.destroy_process_group()


def _change_in_weights(device: torch.device) -> Tensor:
    # In float32 and without drop path, whose draws differ by rank, the ranks' halves add up to the whole batch.
    # AdamW and clipping would both hide a gradient of the wrong size.
    plain_steps = {"optimizer": "sgd", "momentum": 0.0, "clip_grad": None, "weight_decay": 0.0}
    trainer = _trainer(device, drop_path=0.0, precision="fp32", cuda_graphs=False, **plain_steps)
    world = trainer.world
    before = _weights(trainer.model)
    for batch in _Stripes().between(0, 3):
        trainer.train_step({name: values[world.rank :: world.size] for name, values in batch.items()}, SETTINGS.lr)
    return (_weights(trainer.model) - before).cpu()


def _trainer(device: torch.device, drop_path: float = 0.1, **changes: Any) -> Trainer:
    torch.manual_seed(0)
    model = timm.create_model("couplformer_micro", num_classes=CLASSES, offset_bias=3, drop_path_rate=drop_path)
    task = Classification(model, Preprocessing((SIDE, SIDE), (0.5,) * 3, (0.25,) * 3))
    settings: Any = SimpleNamespace(**vars(SETTINGS) | changes)
    return Trainer(task, settings, World.current(device), seed=0)


@precision.without_tf32()
def _top1(trainer: Any, batches: Iterator[Batch]) -> float:
    """Not the task's own scores, which need scikit-learn."""
    right = [
        trainer.task.logits(batch["images"].to(trainer.world.device)).argmax(1).cpu() == batch["labels"]
        for batch in batches
    ]
    return 100 * float(torch.cat(right).float().mean())


def _weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


class _Stripes:
    """Noisy images of stripes. The class is their direction."""

    steps_per_epoch = 20

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
        for step in range(start, stop):
            generator = torch.Generator().manual_seed(step)
            labels = torch.randint(CLASSES, (BATCH,), generator=generator)
            angles = labels[:, None, None] * math.pi / CLASSES
            phases = 2 * math.pi * torch.rand(BATCH, 1, 1, generator=generator)
            waves = (rows * angles.cos() + columns * angles.sin() + phases).sin()
            pixels = 128 + 80 * waves[..., None] + 20 * torch.randn(BATCH, SIDE, SIDE, 3, generator=generator)
            yield {"images": pixels.clamp(0, 255).to(torch.uint8), "labels": labels}


class _Record:
    """A reporter that keeps the losses and the checkpoints in memory."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.states: dict[int, bytes] = {}

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.losses.append(metrics["loss"])

    def save(self, step: int, state: memoryview) -> None:
        self.states[step] = bytes(state)

    def wants_stop(self) -> bool:
        return False

    def wants_save(self) -> bool:
        return False
