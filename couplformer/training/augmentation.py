"""From pictures to a batch of uint8 (B, H, W, 3) images. The task normalises them on the device.

Each augmentation draws from a stream of its own, keyed by position, so turning one off changes no other.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from timm.data import rand_augment_transform
from torch import Tensor
from torchvision.transforms import v2

from couplformer.preprocessing import Preprocessing
from couplformer.training import draws, mixing
from couplformer.training.cropping import CROP_DRAWS, resized_crop, shifted
from couplformer.training.settings import AugmentSettings

SMALL_SIDE = 64  # up to here `crop: true` shifts the image; above, it takes a resized crop
ERASED_AREA = (0.02, 1 / 3)
ERASED_RATIO = 1 / 0.3

Policy = Callable[[Image.Image], Image.Image]


def crop_kind(settings: AugmentSettings, size: tuple[int, int]) -> str:
    """Decide how training crops: `pad`, `resized` or `none`."""
    if settings.crop is True:
        return "pad" if max(size) <= SMALL_SIDE else "resized"
    return settings.crop or "none"


@dataclass(frozen=True)
class EvaluationTransform:
    preprocessing: Preprocessing

    def __call__(self, pictures: Iterable[Image.Image], labels: np.ndarray, positions: np.ndarray) -> dict[str, Tensor]:
        images = _stack(map(self.preprocessing.frame, pictures), self.preprocessing.size)
        return {"images": torch.from_numpy(images), "labels": torch.from_numpy(labels)}


class TrainingTransform:
    """Augments a batch in timm's order: crop, flip, the policies, erasing, then mixing."""

    def __init__(self, settings: AugmentSettings, preprocessing: Preprocessing, seed: int) -> None:
        self.settings = settings
        self.preprocessing = preprocessing
        self.seed = seed
        self.policies = _policies(settings, preprocessing)

    def __call__(self, pictures: Iterable[Image.Image], labels: np.ndarray, positions: np.ndarray) -> dict[str, Tensor]:
        pictures = self._cropped(pictures, positions)
        if self.settings.flip:
            flips = (draws.uniforms(self.seed, "flip", positions, 1)[:, 0] < 0.5).tolist()
            pictures = map(_flipped, pictures, flips)
        for name, policy in self.policies.items():
            pictures = _seeded(policy, pictures, draws.keys(self.seed, name, positions).tolist())
        with _global_generators_restored() if self.policies else contextlib.nullcontext():
            images = _stack(pictures, self.preprocessing.size)

        if self.settings.erase:
            self._erase(images, positions)
        batch = {"images": images, "labels": labels}
        if self.settings.mixup or self.settings.cutmix:
            batch |= mixing.mix_pairs(images, labels, positions, self.settings, self.seed)
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _cropped(self, pictures: Iterable[Image.Image], positions: np.ndarray) -> Iterator[Image.Image]:
        settings = self.settings
        frame = self.preprocessing.frame
        kind = crop_kind(settings, self.preprocessing.size)
        randoms = draws.uniforms(self.seed, "crop", positions, CROP_DRAWS if kind == "resized" else 2).tolist()
        for picture, drawn in zip(pictures, randoms, strict=True):
            if kind == "resized":
                whole = picture if self.preprocessing.fit == "crop" else frame(picture)
                yield resized_crop(whole, self.preprocessing.size, settings.crop_min_area, drawn)
            elif kind == "pad":
                yield shifted(frame(picture), settings.crop_padding, drawn)
            else:
                yield frame(picture)

    def _erase(self, images: np.ndarray, positions: np.ndarray) -> None:
        """Fill a rectangle with noise that has the data's mean and spread."""
        height, width = self.preprocessing.size
        mean, std = (255 * np.array(values, np.float32) for values in (self.preprocessing.mean, self.preprocessing.std))
        chosen = np.flatnonzero(draws.uniforms(self.seed, "erase", positions, 1)[:, 0] < self.settings.erase)
        for number, key in zip(chosen, draws.keys(self.seed, "erased", positions[chosen]), strict=True):
            generator = np.random.default_rng(key)
            area = height * width * generator.uniform(*ERASED_AREA)
            ratio = ERASED_RATIO ** generator.uniform(-1, 1)
            rows = min(height, round(math.sqrt(area * ratio)))
            columns = min(width, round(math.sqrt(area / ratio)))
            top = generator.integers(height - rows + 1)
            left = generator.integers(width - columns + 1)
            noise = generator.standard_normal((rows, columns, len(mean)), dtype=np.float32)
            images[number, top : top + rows, left : left + columns] = (noise * std + mean).clip(0, 255)


def _policies(settings: AugmentSettings, preprocessing: Preprocessing) -> dict[str, Policy]:
    policies: dict[str, Policy] = {}
    fill = preprocessing.fill
    if settings.auto_augment:
        usual = "cifar10" if max(preprocessing.size) <= SMALL_SIDE else "imagenet"
        name = settings.auto_augment if isinstance(settings.auto_augment, str) else usual
        policies["auto_augment"] = v2.AutoAugment(v2.AutoAugmentPolicy(name), fill=fill)
    if asked := settings.rand_augment:
        shape = {"translate_const": int(0.45 * min(preprocessing.size)), "interpolation": preprocessing.resampling}
        config = asked if isinstance(asked, str) else "rand-m9-mstd0.5-inc1"
        policies["rand_augment"] = rand_augment_transform(config, shape | {"img_mean": fill})
    if settings.color_jitter:
        strength = settings.color_jitter
        policies["color_jitter"] = v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength)
    return policies


def _flipped(picture: Image.Image, flip: bool) -> Image.Image:
    return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else picture


def _seeded(policy: Policy, pictures: Iterable[Image.Image], keys: list[int]) -> Iterator[Image.Image]:
    """Apply a policy to each picture, seeded by the picture's key.

    The libraries' policies draw from the global generators: torchvision's from torch, timm's from Python and NumPy.
    """
    for picture, key in zip(pictures, keys, strict=True):
        if isinstance(policy, torch.nn.Module):
            torch.default_generator.manual_seed(key)
        else:
            random.seed(key)
            np.random.seed(key >> 32)
        yield policy(picture)


@contextlib.contextmanager
def _global_generators_restored() -> Iterator[None]:
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _stack(pictures: Iterable[Image.Image], size: tuple[int, int]) -> np.ndarray:
    pixels = bytearray().join([picture.tobytes() for picture in pictures])
    return np.frombuffer(pixels, dtype=np.uint8).reshape(-1, *size, 3)
