"""The parts of the check that ask whether the results are right."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import timm
import torch
from torch import Tensor, nn

from couplformer import backends, precision
from couplformer.backends import parity
from couplformer.backends.triton import TRIAL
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
    grad_checkpointing=False,
    log_every=10,
    eval_every=2,
    checkpoint_minutes=math.inf,
)


def parity_of_back_ends(device: torch.device) -> dict[str, Any]:
    """Compare each back end of the device with the plain form, in each number format, at full-size grids too."""
    device = choose_device(str(device))
    kernels, _ = backends.native_choices(device)
    dtypes = precision.DTYPES if device.type == "cuda" else {"fp32": torch.float32}
    rows = []
    for backend in (kernels, backends.LEAN):
        for name, dtype in dtypes.items():
            with precision.autocast(dtype, device):
                reason = backend.declines(torch.zeros(1, 1, 1, 8, device=device))
            if reason:
                # An old card only costs speed. Kernels that should work on this one and do not are a fault.
                status = FAILED if reason.startswith(TRIAL) else "unavailable"
            else:
                # PyTorch's own 16-bit gradients of long sums are too coarse for the tolerance, or overflow.
                full_size = backend is kernels or dtype == torch.float32
                worst = parity.compare(backend, device, dtype, full_size)
                status = OK if worst.is_close else FAILED
                reason = str(worst)
            rows.append({"backend": backend.name, "precision": name, "status": status, "detail": reason})
    return {"rows": rows, "status": FAILED if any(row["status"] == FAILED for row in rows) else OK}


def short_training(device: torch.device) -> dict[str, Any]:
    """Train on stripes through the real loop, and then train the second half again from its checkpoint."""
    device = choose_device(str(device))
    torch.backends.cudnn.deterministic = True
    stripes = _Stripes()
    record = _Record()
    straight = _trainer(device)
    straight.fit(stripes, None, record)
    top1 = _top1(straight, stripes.between(1000, 1004))

    resumed = _trainer(device)
    resumed.restore(record.states[stripes.steps_per_epoch])
    halfway = _weights(resumed.model)
    resumed.fit(stripes, None, _Record())
    final = _weights(straight.model)
    drift = float((_weights(resumed.model) - final).norm() / (final - halfway).norm())
    row = {
        "backend": straight.backend.name,
        "steps": straight.step,
        "first_loss": record.losses[0],
        "last_loss": record.losses[-1],
        "top1": top1,
        "drift_after_resume": drift,
    }
    return {"rows": [row], "status": OK if top1 >= LEAST_TOP1 and drift <= MOST_DRIFT else FAILED}


def _trainer(device: torch.device) -> Trainer:
    torch.manual_seed(0)
    model = timm.create_model("couplformer_micro", num_classes=CLASSES, offset_bias=3, drop_path_rate=0.1)
    task = Classification(model, Preprocessing((SIDE, SIDE), (0.5,) * 3, (0.25,) * 3))
    return Trainer(task, SETTINGS, World(device), seed=0)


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
