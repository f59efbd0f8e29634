"""The device's half: from a kit to the batch that `TrainingTransform` would have made, but for rounding and noise."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer import cuda_graphs
from couplformer.training.device import jpeg
from couplformer.training.device.kit import Kit
from couplformer.training.device.operators import OPERATORS
from couplformer.training.loop import Batch
from couplformer.training.mixing import Mix

WIDEST_NUMBER = 8  # bytes


class AssembledBatches:
    """A `BatchSource` on top of one that gives kits. It assembles the next batch while the model trains on this one.

    The work has its own thread, since nvJPEG blocks its caller, and on a GPU its own stream.
    """

    def __init__(self, kits: Any, device: torch.device) -> None:
        self.kits = kits
        self.steps_per_epoch = kits.steps_per_epoch
        self.device = device if device.type == "cuda" else torch.device("cpu")  # Apple's GPUs lack float64
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        # The kits are drawn in this thread: with no loader process, that seeds generators which the model uses too.
        with ThreadPoolExecutor(1) as thread, contextlib.closing(self.kits.between(start, stop)) as kits:
            due: Future[Batch] | None = None
            for kit in kits:
                following = thread.submit(self._assemble, kit)
                if due:
                    yield self._handed_over(due.result())
                due = following
            if due:
                yield self._handed_over(due.result())

    def _assemble(self, kit: Kit) -> Batch:
        if self.stream is None:
            return assemble(kit, self.device)
        with cuda_graphs.no_waits, torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            batch = assemble(kit, self.device)
            # The model may now read the batch. And nvJPEG, on its own stream, may reuse the memory that this one freed.
            self.stream.synchronize()
        return batch

    def _handed_over(self, batch: Batch) -> Batch:
        if self.stream is not None:
            for tensor in batch.values():  # or its memory could go to a later batch while the model still reads it
                tensor.record_stream(torch.cuda.current_stream(self.device))
        return batch


def assemble(kit: Kit, device: torch.device) -> Batch:
    flips, levels, mixing, targets, *calls = _sent_together(
        [
            [kit.flips],
            kit.preprocessing.levels,
            _mixing_arguments(kit.mixes, len(kit.boxes)),
            list(kit.targets.values()),
            *((call.numbers, call.arguments) for call in kit.calls),
        ],
        device,
    )
    encoded = sum(kit.file_sizes)
    pixels = kit.payload[encoded:].to(device, non_blocking=True)
    finished = pixels.view(-1, *kit.preprocessing.size, 3).permute(0, 3, 1, 2)
    decoded = jpeg.decode_all(list(kit.payload[:encoded].split(kit.file_sizes)), device) if encoded else []
    images = _crops(kit, decoded, finished)
    images = torch.where(flips[0].view(-1, 1, 1, 1), images.flip(3), images)
    for call, (numbers, arguments) in zip(kit.calls, calls, strict=True):
        images.index_copy_(0, numbers, OPERATORS[call.operator](images.index_select(0, numbers), arguments))

    images = images.permute(0, 2, 3, 1).contiguous()
    if kit.erasures:
        _erase(images, kit, *levels)
    if kit.mixes:
        images = _mixed(images, *mixing)
    return {"images": images} | dict(zip(kit.targets, targets, strict=True))


def _sent_together(groups: list[Sequence[np.ndarray]], device: torch.device) -> list[list[Tensor]]:
    """Send a batch's many small arrays in one copy, from pinned memory."""
    arrays = [torch.from_numpy(np.ascontiguousarray(array)) for group in groups for array in group]
    sizes = [array.nbytes + -array.nbytes % WIDEST_NUMBER for array in arrays]
    joined = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")

    def unpacked(memory: Tensor) -> Iterator[Tensor]:
        for array, part in zip(arrays, memory.split(sizes), strict=True):
            yield part[: array.nbytes].view(array.dtype).view(array.shape)

    for array, place in zip(arrays, unpacked(joined), strict=True):
        place.copy_(array)
    sent = unpacked(joined.to(device, non_blocking=True))
    return [[next(sent) for _ in group] for group in groups]


def _crops(kit: Kit, decoded: list[Tensor], finished: Tensor) -> Tensor:
    """Return the uint8 (B, 3, H, W) crops. The files differ in size, so this is the one step that goes by image."""
    if not decoded:
        return finished.contiguous()
    files = iter(decoded)
    others = iter(finished.float())
    crops = []
    for box in kit.boxes:
        if box is None:
            crops.append(next(others)[None])
        else:
            left, top, right, bottom = box
            part = next(files)[None, :, top:bottom, left:right].float()  # CUDA does not resize bytes
            crops.append(F.interpolate(part, kit.preprocessing.size, mode="bicubic", antialias=True))
    return torch.cat(crops).round_().clamp_(0, 255).to(torch.uint8).contiguous()


def _erase(images: Tensor, kit: Kit, mean: Tensor, std: Tensor) -> None:
    """Fill the rectangles with noise. It is drawn here, since on the host it would cost as much as all other draws."""
    places = [images[number, rows, columns] for number, rows, columns, _ in kit.erasures]
    areas = [place.shape[0] * place.shape[1] for place in places]
    noise = torch.empty(sum(areas), len(mean), device=images.device)
    generator = torch.Generator(images.device)
    for part, (*_, seed) in zip(noise.split(areas), kit.erasures, strict=True):
        part.normal_(generator=generator.manual_seed(seed))
    for place, part in zip(places, noise.mul_(std).add_(mean).clamp_(0, 255).split(areas), strict=True):
        place.copy_(part.view(*place.shape[:2], len(mean)))


def _mixing_arguments(mixes: list[Mix], count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give every image a partner, a weight and a box. Those of an unmixed image change nothing."""
    partners = np.arange(count)
    weights = np.ones(count, dtype=np.float32)
    boxes = np.zeros((count, 4), dtype=np.int64)
    for mix in mixes:
        pair = slice(mix.first, mix.first + 2)
        partners[pair] = mix.first + 1, mix.first
        if mix.box:
            boxes[pair] = mix.box
        else:
            weights[pair] = mix.weight
    return partners, weights, boxes


def _mixed(images: Tensor, partners: Tensor, weights: Tensor, boxes: Tensor) -> Tensor:
    top, bottom, left, right = boxes.view(-1, 4, 1, 1, 1).unbind(1)
    rows = torch.arange(images.shape[1], device=images.device).view(-1, 1, 1)
    columns = torch.arange(images.shape[2], device=images.device).view(-1, 1)
    is_swapped = ((top <= rows) & (rows < bottom)) & ((left <= columns) & (columns < right))
    own = torch.where(is_swapped, 0, weights.view(-1, 1, 1, 1))
    return (own * images).add_((1 - own) * images.index_select(0, partners)).round_().to(torch.uint8)
