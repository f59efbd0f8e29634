"""The loader's half: a batch's files and all of its random draws, as a kit that the device assembles."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from couplformer.preprocessing import Picture, Preprocessing
from couplformer.training import mixing
from couplformer.training.augmentation import TrainingTransform, crop_kind
from couplformer.training.cropping import crop_box
from couplformer.training.device.jpeg import Jpeg
from couplformer.training.device.policies import Call, NotedPolicies
from couplformer_settings.training import AugmentSettings


@dataclass(frozen=True)
class Kit:
    """Only `payload` is a tensor, since each tensor costs a file in shared memory on its way out of a loader."""

    preprocessing: Preprocessing
    payload: Tensor  # bytes: the JPEGs, and then the finished crops as (H, W, 3)
    file_sizes: list[int]
    boxes: list[tuple[int, int, int, int] | None]  # each image's crop: left, top, right, bottom. None if it is finished
    flips: np.ndarray
    calls: list[Call]
    erasures: list[tuple[int, slice, slice, int]]  # the image's number, its rows and columns, and the noise's seed
    mixes: list[mixing.Mix]
    targets: dict[str, np.ndarray]  # the rest of the batch: labels, and what mixing adds to them

    def pin_memory(self) -> "Kit":
        """`DataLoader` calls this in a thread of its own. A copy from pageable memory would hold up its caller."""
        return replace(self, payload=self.payload.pin_memory())


class KitTransform:
    """Draws what `TrainingTransform` draws, and leaves the work on pixels to `assembly.py`.

    A `Jpeg` stays encoded. A picture that is already decoded is cropped here.
    """

    def __init__(self, settings: AugmentSettings, preprocessing: Preprocessing, seed: int) -> None:
        self.host = TrainingTransform(settings, preprocessing, seed)
        self.policies = NotedPolicies(self.host.policies, preprocessing, seed)

    def __call__(self, pictures: Iterable[Jpeg | Picture], labels: np.ndarray, positions: np.ndarray) -> Any:
        host = self.host
        settings = host.settings
        height, width = size = host.preprocessing.size
        files = []
        pixels = []
        boxes: list[tuple[int, int, int, int] | None] = []
        for picture, drawn in zip(pictures, host.crop_draws(positions), strict=True):
            if isinstance(picture, Jpeg):
                files.append(picture.data)
                boxes.append(crop_box(picture.size, width / height, settings.crop_min_area, drawn))
            else:
                pixels.append(host.cropped(picture, drawn).tobytes())
                boxes.append(None)

        erasures = [
            (number, rows, columns, int(generator.integers(1 << 63)))
            for number, rows, columns, generator in host.erasures(positions)
        ]
        mixes = []
        targets = {"labels": labels}
        if settings.mixup or settings.cutmix:
            mixes = mixing.draw_mixes(positions, size, settings, host.seed)
            targets |= mixing.mixed_labels(labels, mixes)
        return Kit(
            preprocessing=host.preprocessing,
            payload=_joined(files + pixels),
            file_sizes=[len(file) for file in files],
            boxes=boxes,
            flips=host.flips(positions),
            calls=self.policies.calls(positions),
            erasures=erasures,
            mixes=mixes,
            targets=targets,
        )


def _joined(parts: list[bytes]) -> Tensor:
    """In a loader process, write straight into the file in shared memory that will carry the batch.

    PyTorch would copy the bytes there through a new mapping, at the cost of a page fault for every 4 kB.
    """
    in_loader = torch.utils.data.get_worker_info() is not None
    if not in_loader or torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        return torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
    storage: Any = torch.UntypedStorage._new_shared(sum(map(len, parts)))  # as PyTorch's own `default_collate` does
    with os.fdopen(storage._get_shared_fd(), "wb", closefd=False) as file:
        file.seek(0)
        file.writelines(parts)
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def takes_jpegs(settings: AugmentSettings, preprocessing: Preprocessing) -> bool:
    """Tell whether the device can make this recipe's crops. It knows only the resized crop of a whole image."""
    return crop_kind(settings, preprocessing.size) == "resized" and preprocessing.fit == "crop"
