"""The training loop. It knows nothing of Ray, MLflow or shards: they reach it through the protocols below."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from couplformer import precision, user_code
from couplformer.errors import CouplformerError
from couplformer.training import checkpoint, draws, image_scales, micro_batches, optimisation, pulse
from couplformer.training.average import Average
from couplformer.training.backend_choice import Step, apply_backend
from couplformer.training.best import Best
from couplformer.training.loss import Loss
from couplformer.training.meter import DivergedError, Meter
from couplformer.training.replay import Outcome, Replay
from couplformer.training.saver import BackgroundSaver
from couplformer.training.snapshot import Snapshot, SnapshotBuffer
from couplformer.training.world import World
from couplformer.transfer import freeze_backbone, frozen_parameters

if TYPE_CHECKING:  # the check trains without pydantic
    from couplformer_settings.training import TrainSettings

Batch = dict[str, Any]  # each value has one entry per sample: a tensor's rows, or a list
Probe = Callable[[nn.Module], dict[str, float]]
"""Further measures of the model, taken on the first rank whenever it is scored."""


class Task(Protocol):
    model: nn.Module

    def loss_with_parts(self, model: nn.Module, batch: Batch) -> Loss:
        """Sum the loss over the batch's samples. `model` is `self.model`, wrapped for DDP or compiled."""

    def evaluate(self, batches: Iterable[Batch], world: World) -> dict[str, float]:
        """Scores over all ranks' batches, on the first rank at least."""


class BatchSource(Protocol):
    steps_per_epoch: int

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        """This rank's slice of each of those steps' global batches."""


class Reporter(Protocol):
    """Called on the first rank only."""

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def save(self, step: int, state: memoryview) -> None:
        """Called in another thread, while training goes on. `state` holds only until this returns."""

    def wants_stop(self) -> bool:
        """Asked at each report. If so, training is scored, saved and ended there."""

    def wants_save(self) -> bool:
        """Asked after each step, so it must be quick."""


class Trainer:
    def __init__(
        self,
        task: Task,
        settings: TrainSettings,
        world: World,
        seed: int,
        probe: Probe | None = None,
        image_size: tuple[int, int] = (0, 0),
        has_user_model: bool = False,
    ) -> None:
        """`image_size`, if it is given, lets the choice of a back end allow for the GPU's memory."""
        self.task = task
        self.settings = settings
        self.world = world
        self.seed = seed
        self.probe = probe
        self.has_user_code = has_user_model or any(map(user_code.name_of, (settings.loss, settings.optimizer)))
        self.model = task.model.to(world.device)
        self.frozen_norms = freeze_backbone(self.model) if settings.freeze_backbone else []
        self._enter_training()
        if settings.grad_checkpointing:
            self.model.set_grad_checkpointing(True)  # type: ignore[operator]
        self.dtype = precision.compute_dtype(settings.precision, world.device)
        # With `auto`, the caller finds the size by way of `rehearse`, and sets it here.
        self.micro_batch_size = None if settings.micro_batch_size == "auto" else settings.micro_batch_size
        images = min(self.micro_batch_size or math.inf, math.ceil(settings.batch_size / world.size))
        step = Step(self.dtype, settings.compile, int(images * math.prod(image_size)))
        self.backend = apply_backend(self.model, settings.backend, step, world)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.dtype == torch.float16)
        self.optimizers = optimisation.make_optimizers(self.model, settings)
        self.parallel = _parallel(self.model, world, self.has_user_code) if world.size > 1 else None
        self.runner: Any = self.parallel or self.model
        if settings.compile and hasattr(self.model, "compile_for_any_size"):
            self.model.compile_for_any_size()  # type: ignore[operator]
        elif settings.compile:
            self.runner = torch.compile(self.runner)
        self.replay = Replay(world.device) if settings.cuda_graphs and world.device.type == "cuda" else None
        self.step = 0
        self.best = Best()
        self.average = Average(self.model, settings.ema)
        self.loss_parts: dict[str, Tensor] = {}  # the terms of what the last `train_step` returned
        self.wants_grad_norm = False  # clipping measures it anyway; otherwise only a reported step pays for it
        self.grad_norm = torch.zeros(())  # of the last step that measured it, before clipping
        self._snapshots = SnapshotBuffer(world.device)
        self._frozen = checkpoint.Frozen(frozen_parameters(self.model).items() if settings.freeze_backbone else ())
        parameter_names = dict(self.model.named_parameters()).keys() & self.model.state_dict().keys()
        self._parameter_names = parameter_names - self._frozen.weights.keys()

    def restore(self, state: bytes) -> None:
        self.step, self.best = checkpoint.restore(
            state, self.model, self.optimizers, self.scaler, self.average, self._frozen
        )
        if self.replay:  # the optimisers' state now lies elsewhere
            self.replay.forget()

    def fit(self, batches: BatchSource, scored: Iterable[Batch] | None, reporter: Reporter) -> dict[str, float]:
        """Train to the end of the schedule; returns the last model's scores on `scored`.

        With `ema`, the averaged weights are the ones that are scored, and the model has them at the end.
        """
        with BackgroundSaver(functools.partial(self._write, reporter)) as saver:
            scores = self._train(batches, scored, reporter, saver)
        self.average.put_in_model()
        return self.evaluate(scored) if scores is None else scores  # other ranks' may be empty

    def _train(
        self, batches: BatchSource, scored: Iterable[Batch] | None, reporter: Reporter, saver: BackgroundSaver
    ) -> dict[str, float] | None:
        settings = self.settings
        per_epoch = batches.steps_per_epoch
        total = optimisation.total_steps(settings, per_epoch)
        meter = Meter(self.world, settings.batch_size)
        scores = None
        first_step = self.step + 1
        for batch in meter.timed(() if self.is_out_of_patience else batches.between(self.step, total)):
            lr = optimisation.learning_rate(settings, self.step, per_epoch)
            number = self.step + 1
            ends_epoch = number % per_epoch == 0 or number == total
            reports = ends_epoch or number % settings.log_every == 0 or number == 1
            self.wants_grad_norm = reports
            loss = self.train_step(batch, lr, image_scales.scale_at(settings.image_scales, self.step, total))
            meter.add(loss, self.loss_parts)
            if self.step == first_step and self.world.rank == 0:  # only now do the optimisers have their state
                saver.prepare(functools.partial(self._snapshots.reserve, self._state_bytes()))
            stops = False
            if reports:
                metrics = meter.read(self.step) | {"lr": lr, "epoch": self.step / per_epoch}
                if math.isfinite(grad_norm := float(self.grad_norm)):  # fp16 skips a step that overflows
                    metrics["grad_norm"] = grad_norm
                stops = bool(self.world.first_ranks(reporter.wants_stop))
                if self.step % (per_epoch * settings.eval_every) == 0 or self.step == total or stops:
                    with self.average.in_model():
                        scores = self.evaluate(scored)
                        self._compare_with_best(scores)
                    metrics |= {name: value for name, value in scores.items() if name != "count"}
                    stops |= self.is_out_of_patience
                if self.world.rank == 0:
                    reporter.log(self.step, metrics)

            is_overdue = saver.idle_seconds() >= 60 * settings.checkpoint_minutes
            is_asked = self.world.rank == 0 and reporter.wants_save()
            if self.world.rank == 0 and (ends_epoch or stops or is_overdue or is_asked):
                saver.save(self.step, self.snapshot)
            if is_asked:  # the process may be about to end, so no later step should be lost
                saver.wait()
            if stops:
                break
            if reports:
                meter.restart()
        return scores

    def train_step(self, batch: Batch, lr: float, image_scale: float = 1.0) -> Tensor:
        """Take one optimiser step. Return this rank's part of the mean loss, without waiting for the device."""
        if not self.model.training:  # the call visits every module, which a small model on a GPU would notice
            self._enter_training()
        self.seed_dropout()
        optimisation.set_learning_rate(self.optimizers, lr)
        outcome = self.replay.step(self, batch, image_scale) if self.replay else self.compute_step(batch, image_scale)
        pulse.beat(self.step + 1)
        loss = outcome.pop("loss")
        self.grad_norm = outcome.pop("grad_norm", self.grad_norm)
        self.loss_parts = {name.removeprefix("loss/"): part for name, part in outcome.items()}
        self.average.update(self.step)
        self.step += 1
        return loss

    def compute_step(self, batch: Batch, image_scale: float) -> Outcome:
        """The part of a step that a CUDA graph replays. It must read nothing on the host that changes with the step."""
        outcome: dict[str, Any] = {}
        pieces = micro_batches.split(batch, self.micro_batch_size)
        for piece in pieces:
            postpone = self.parallel is not None and piece is not pieces[-1]
            with self.parallel.no_sync() if postpone and self.parallel else contextlib.nullcontext():
                with precision.autocast(self.dtype, self.world.device):
                    summed = self.task.loss_with_parts(self.runner, self._as_input(piece, image_scale))
                    loss = summed.total / self.settings.batch_size
                # DDP averages over ranks; undoing that weights each rank by its number of samples.
                self.scaler.scale(loss * self.world.size).backward()
            pulse.beat()
            outcome["loss"] = outcome.get("loss", 0) + loss.detach().float()
            for name, part in summed.parts.items():
                outcome[f"loss/{name}"] = outcome.get(f"loss/{name}", 0) + part.detach() / self.settings.batch_size
        return outcome | self._update()

    def changing_tensors(self) -> dict[str, list[Tensor]]:
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        return {
            "the weights": [*self.model.parameters(), *self.model.buffers()],
            "the optimiser's state": [value for state in states for value in state.values()],
        }

    def drop_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _as_input(self, batch: Batch, image_scale: float) -> Batch:
        batch = on_device(batch, self.world.device)
        return batch if image_scale == 1 else batch | {"images": image_scales.shrunken(batch["images"], image_scale)}

    def rehearse(self, batch: Batch) -> None:
        """Take the memory that a micro-batch takes, on this rank alone, and leave the model as it was."""
        self._enter_training()
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        try:
            with precision.autocast(self.dtype, self.world.device):
                loss = self.task.loss_with_parts(self.model, on_device(batch, self.world.device)).total
            # Unlike `backward`, this reaches neither the parameters' gradients nor DDP.
            torch.autograd.grad(loss, [p for p in self.model.parameters() if p.requires_grad], allow_unused=True)
        finally:
            for buffer, before in zip(self.model.buffers(), buffers, strict=True):
                buffer.detach().copy_(before)

    def _update(self) -> Outcome:
        # On its own, fused AdamW takes the scaler's verdict without waiting for the device.
        optimizer: Any = optimisation.Together(self.optimizers) if len(self.optimizers) > 1 else self.optimizers[0]
        measured = {}
        if clip := self.settings.clip_grad:
            self.scaler.unscale_(optimizer)
            measured["grad_norm"] = nn.utils.clip_grad_norm_(self.model.parameters(), clip, foreach=True)
        elif self.wants_grad_norm or (self.replay and not self.replay.refusal):  # a recording serves every step
            self.scaler.unscale_(optimizer)
            gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
            measured["grad_norm"] = nn.utils.get_total_norm(gradients, foreach=True)
        self.scaler.step(optimizer)
        self.scaler.update()
        self.drop_gradients()
        return measured

    @precision.without_tf32()
    def evaluate(self, batches: Iterable[Batch] | None) -> dict[str, float]:
        """Score the model in float32, as the commands `evaluate` and `predict` will run it."""
        self.world.share_buffers(self.model)
        moved = (on_device(batch, self.world.device) for batch in pulse.beating(batches or ()))
        scores = {} if batches is None else self.task.evaluate(moved, self.world)
        return scores | (self.probe(self.model) if self.probe and self.world.rank == 0 else {})

    @property
    def is_out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.best.scores_since >= self.settings.patience

    def _compare_with_best(self, scores: dict[str, float]) -> None:
        if (metric := self.settings.keep_best) is None:
            return
        if not self.world.first_ranks(lambda: metric in scores):
            raise CouplformerError(f"train.keep_best={metric} has no value, since val has no image of that class")
        # The loop does not know the metrics, so its caller turns `auto` into `min` where lower is better.
        sign = -1 if self.settings.best_mode == "min" else 1
        merit = self.world.first_ranks(lambda: sign * scores[metric])
        self.best.consider(self.model, self.step, merit, self.world.first_ranks(lambda: scores.get("eval_loss", 0.0)))

    def _enter_training(self) -> None:
        self.model.train()
        for norm in self.frozen_norms:
            norm.eval()

    def seed_dropout(self) -> None:
        key = int(draws.keys(self.seed, f"dropout {self.world.rank}", np.array([self.step]))[0])
        if self.has_user_code:
            draws.seed_global_generators(key)
        else:
            torch.default_generator.manual_seed(key)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(key)

    def snapshot(self) -> Snapshot:
        """Copy the training state. This is all of a checkpoint that training waits for."""
        return self._snapshots.take(*self._state())

    def _state(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        return checkpoint.contents(
            self.model, self.optimizers, self.scaler, self.step, self.best, self.average, self._frozen
        )

    def _state_bytes(self) -> int:
        tensors = list(self._state()[0].values())
        if self.settings.keep_best and not self.best.weights:
            tensors += (value for name, value in self.model.state_dict().items() if name not in self._frozen.weights)
        return sum(tensor.nbytes for tensor in tensors)

    def _write(self, reporter: Reporter, step: int, snapshot: Snapshot) -> None:
        state = snapshot.file()
        # With NumPy, since PyTorch would start a second team of threads beside training's.
        weights = (snapshot.tensors[f"model/{name}"] for name in self._parameter_names)
        if not all(np.isfinite(weight.float().numpy()).all() for weight in weights):
            raise DivergedError("the weights", step)
        reporter.save(step, state)


def on_device(batch: Batch, device: torch.device) -> Batch:
    def moved(values: Any) -> Any:
        if isinstance(values, list):
            return list(map(moved, values))
        return values.to(device, non_blocking=True) if isinstance(values, Tensor) else values

    return {name: moved(values) for name, values in batch.items()}


def _parallel(model: nn.Module, world: World, may_skip_parameters: bool) -> DistributedDataParallel:
    # DDP lays its buckets out anew after a process's first step. Among three or more ranks that changes the order of
    # the sums, so a resumed run would drift. Looking for unused parameters keeps the layout; GPUs are not exact anyway.
    keep_layout = world.size > 2 and world.device.type == "cpu"
    looks = keep_layout or may_skip_parameters
    return DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=looks)
