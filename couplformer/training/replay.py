"""Record a training step once as a CUDA graph, and replay it with one call to the driver.

The host then no longer limits how fast a GPU trains. A replay runs the same kernels as an ordinary step, and reads the
batch, the learning rate and dropout's seed from the device.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from couplformer import cuda_graphs
from couplformer.backends.parity import Difference, difference
from couplformer.training.world import World

log = logging.getLogger(__name__)

Batch = dict[str, Any]
Outcome = dict[str, Tensor]  # a step's loss, and whatever else it measures

ORDINARY_STEPS_FIRST = 2  # of one shape in a row; they compile the kernels and make the optimisers' state
TOLERANCE = 0.1  # of a step's effect, since some of PyTorch's operators add in no fixed order
STEPS_IN_MEMORY = 2.5  # a recording holds its memory, and evaluation or a batch of another shape needs its own


class Stepper(Protocol):
    task: Any
    world: World
    scaler: torch.amp.GradScaler
    has_user_code: bool

    def seed_dropout(self) -> None: ...

    def compute_step(self, batch: Batch, image_scale: float) -> Outcome: ...

    def changing_tensors(self) -> dict[str, list[Tensor]]:
        """All that a step changes, in named groups."""

    def drop_gradients(self) -> None: ...


@dataclass(frozen=True)
class _Recording:
    kind: tuple[Any, ...]
    graph: torch.cuda.CUDAGraph
    batch: dict[str, Tensor]
    outcome: Outcome

    def replay(self, batch: Batch) -> Outcome:
        for name, values in self.batch.items():
            values.copy_(batch[name], non_blocking=True)
        self.graph.replay()
        return {name: value.clone() for name, value in self.outcome.items()}


class Replay:
    """Takes steps on the current GPU. It holds one recording, for the latest shape that has come several times."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.refusal: str | None = None
        self.recording: _Recording | None = None
        self.last_kind: tuple[Any, ...] = ()
        self.repeats = 0

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self.forget()
        log.warning("Training steps are not replayed as a CUDA graph, since %s", reason)

    def forget(self) -> None:
        self.recording = None
        self.repeats = 0

    def step(self, stepper: Stepper, batch: Batch, image_scale: float) -> Outcome:
        if not self.refusal and not self.last_kind and (reason := _why_unrecordable(stepper, batch)):
            self.refuse(reason)
        if self.refusal:
            return stepper.compute_step(batch, image_scale)

        kind = image_scale, *((name, values.shape, values.dtype) for name, values in batch.items())
        self.repeats = self.repeats + 1 if kind == self.last_kind else 0
        self.last_kind = kind
        if self.recording and self.recording.kind == kind:
            return self.recording.replay(batch)
        if self.repeats < ORDINARY_STEPS_FIRST:
            return stepper.compute_step(batch, image_scale)
        self.forget()
        if not self._has_room():
            self.refuse("the GPU has too little memory for a recording")
            return stepper.compute_step(batch, image_scale)
        return self._record_and_compare(stepper, kind, batch, image_scale)

    def _has_room(self) -> bool:
        room = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return STEPS_IN_MEMORY * torch.cuda.max_memory_allocated(self.device) < room

    def _record_and_compare(self, stepper: Stepper, kind: tuple[Any, ...], batch: Batch, image_scale: float) -> Outcome:
        """Take the step in the ordinary way, and again from a recording. The ordinary one is the one that counts."""
        before = _State(stepper)
        # On the recording's own stream, where the libraries must have made their first allocations beforehand.
        stream = torch.cuda.Stream(self.device)
        with cuda_graphs.on_stream(stream), cuda_graphs.noting_waits() as waits:
            outcome = stepper.compute_step(batch, image_scale)
        if waits:
            self.refuse(f"the step waits for the GPU, at {waits[0]}")
            return outcome
        after = _State(stepper)
        if after.scale.get("scale", 1) < before.scale.get("scale", 1):  # fp16 skipped the step, which proves nothing
            return outcome
        try:
            inputs = {name: torch.empty_like(values, device=self.device) for name, values in batch.items()}
            graph = torch.cuda.CUDAGraph()
            with cuda_graphs.no_waits, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                recording = _Recording(kind, graph, inputs, stepper.compute_step(inputs, image_scale))
            before.put_back()
            stepper.seed_dropout()
            loss = difference("the loss", recording.replay(batch)["loss"], outcome["loss"], TOLERANCE / 10)
            wrong = [found for found in (loss, *before.differences_in_change(after)) if not found.is_close]
            if wrong:
                self.refuse(f"a recorded step differs from an ordinary one: {wrong[0]}")
            else:
                self.recording = recording
        except Exception as error:  # such as too little memory after all
            stepper.drop_gradients()
            if stepper.scaler.is_enabled():  # or it would take the next step for the rest of this one
                stepper.scaler._per_optimizer_states.clear()
            self.refuse(f"recording failed: {' '.join(str(error).split())[:200]}")
        after.put_back()
        return outcome


class _State:
    """A copy of all that a step changes."""

    def __init__(self, stepper: Stepper) -> None:
        self.scaler = stepper.scaler
        self.scale = self.scaler.state_dict()
        self.live = {name: group for name, group in stepper.changing_tensors().items() if group}
        self.copies = {name: [tensor.detach().clone() for tensor in group] for name, group in self.live.items()}

    @torch.no_grad()
    def put_back(self) -> None:
        self.scaler.load_state_dict(self.scale)
        for name, group in self.live.items():
            for tensor, copy in zip(group, self.copies[name], strict=True):
                tensor.copy_(copy)

    @torch.no_grad()
    def differences_in_change(self, expected: "_State") -> Iterable[Difference]:
        """Compare how each group has changed since this copy with how it should have."""

        def change(name: str, tensors: list[Tensor]) -> Tensor:
            pairs = zip(tensors, self.copies[name], strict=True)
            # Not the counts of steps, whose change of one would hide all others.
            return torch.cat([(now - then).flatten() for now, then in pairs if now.ndim and now.is_floating_point()])

        for name, group in self.live.items():
            yield difference(
                f"the change in {name}", change(name, group), change(name, expected.copies[name]), TOLERANCE
            )


def _why_unrecordable(stepper: Stepper, batch: Batch) -> str | None:
    """Say what is known, before the first step, to stand in the way of a recording."""
    task = stepper.task
    if stepper.world.size > 1:
        return "several workers exchange their gradients during the backward pass"
    if not all(isinstance(values, Tensor) for values in batch.values()):
        return "the images of a batch differ in size"
    models = [part for part in vars(task).values() if isinstance(part, nn.Module)]
    is_ours = type(task).__module__.startswith("couplformer.") and not stepper.has_user_code
    if not is_ours or not all(map(cuda_graphs.is_recordable, models)):
        return "code of your own or a hook would run only once, while the step is recorded"
    return None
