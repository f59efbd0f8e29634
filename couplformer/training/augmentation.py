"""From pictures to a batch of uint8 (B, H, W, 3) images. The task normalises them on the device.

At full depth the batch is float32 (B, H, W, bands), and holds the files' own values.

Each augmentation draws from a stream of its own, keyed by position, so turning one off changes no other.
"""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import rand_augment_transform
from torch import Tensor
from torchvision.transforms import v2

from couplformer import user_code
from couplformer.errors import CouplformerError
from couplformer.preprocessing import Fill, Picture, Preprocessing
from couplformer.training import draws, mixing
from couplformer.training.cropping import CROP_DRAWS, resized_crop, shifted
from couplformer_settings.training import AugmentSettings

SMALL_SIDE = 64  # up to here `crop: true` shifts the image; above, it takes a resized crop
ERASED_AREA = (0.02, 1 / 3)
ERASED_RATIO = 1 / 0.3

Policy = Callable[[Any], Any]


def crop_kind(settings: AugmentSettings, size: tuple[int, int]) -> str:
    """Decide how training crops: `pad`, `resized` or `none`."""
    if settings.crop is True:
        return "pad" if max(size) <= SMALL_SIDE else "resized"
    return settings.crop or "none"


@dataclass(frozen=True)
class EvaluationTransform:
    preprocessing: Preprocessing

    def __call__(self, pictures: Iterable[Picture], labels: np.ndarray, positions: np.ndarray) -> dict[str, Tensor]:
        images = stack(map(self.preprocessing.frame, pictures), self.preprocessing)
        return {"images": torch.from_numpy(images), "labels": torch.from_numpy(labels)}


class TrainingTransform:
    """Augments a batch in timm's order: crop, flip, the policies, the user's own, erasing, then mixing."""

    def __init__(self, settings: AugmentSettings, preprocessing: Preprocessing, seed: int) -> None:
        self.settings = settings
        self.preprocessing = preprocessing
        self.seed = seed
        self.crop = crop_kind(settings, preprocessing.size)
        self.policies = make_policies(settings, preprocessing)
        self.custom = user_code.Function(settings.custom) if settings.custom else None

    def __call__(self, pictures: Iterable[Picture], labels: np.ndarray, positions: np.ndarray) -> dict[str, Tensor]:
        pictures = map(self.cropped, pictures, self.crop_draws(positions))
        pictures = map(flipped, pictures, self.flips(positions).tolist())
        images = stack_with_policies(pictures, self.policies, self.preprocessing, self.seed, positions)

        if self.custom:
            self._apply_custom(self.custom, images, positions)
        if self.settings.erase:
            self._erase(images, positions)
        batch = {"images": images, "labels": labels}
        if self.settings.mixup or self.settings.cutmix:
            batch |= mixing.mix_pairs(images, labels, positions, self.settings, self.seed)
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def crop_draws(self, positions: np.ndarray) -> list[list[float]]:
        return draws.uniforms(self.seed, "crop", positions, CROP_DRAWS if self.crop == "resized" else 2).tolist()

    def flips(self, positions: np.ndarray) -> np.ndarray:
        return (draws.uniforms(self.seed, "flip", positions, 1)[:, 0] < 0.5) & self.settings.flip

    def cropped(self, picture: Picture, drawn: list[float]) -> Picture:
        return self.preprocessing.moved(picture, functools.partial(self._crop, self.crop, drawn))

    def _crop(self, kind: str, drawn: list[float], picture: Image.Image, fill: Fill) -> Image.Image:
        frame = self.preprocessing.frame_plane
        if kind == "resized":
            whole = picture if self.preprocessing.fit == "crop" else frame(picture, fill)
            return resized_crop(whole, self.preprocessing.size, self.settings.crop_min_area, drawn)
        if kind == "pad":
            return shifted(frame(picture, fill), self.settings.crop_padding, drawn, fill)
        return frame(picture, fill)

    def _apply_custom(self, custom: user_code.Function, images: np.ndarray, positions: np.ndarray) -> None:
        with global_generators_restored():
            for image, key in zip(images, draws.keys(self.seed, "custom", positions).tolist(), strict=True):
                draws.seed_global_generators(key)
                result = np.asarray(custom.call(image if self.preprocessing.depth else Image.fromarray(image)))
                if result.shape != image.shape or not np.can_cast(result.dtype, image.dtype, "same_kind"):
                    raise CouplformerError(
                        f"{custom.name} must return an image like the one it gets, {image.dtype} of shape "
                        f"{image.shape}; it gave {result.dtype} of shape {result.shape}"
                    )
                image[:] = result

    def erasures(self, positions: np.ndarray) -> Iterator[tuple[int, slice, slice, np.random.Generator]]:
        """Yield each erased image's number, the rows and columns to erase, and the generator for their noise."""
        height, width = self.preprocessing.size
        chosen = np.flatnonzero(draws.uniforms(self.seed, "erase", positions, 1)[:, 0] < self.settings.erase)
        for number, key in zip(chosen.tolist(), draws.keys(self.seed, "erased", positions[chosen]), strict=True):
            generator = np.random.default_rng(key)
            area = height * width * generator.uniform(*ERASED_AREA)
            ratio = ERASED_RATIO ** generator.uniform(-1, 1)
            rows = min(height, round(math.sqrt(area * ratio)))
            columns = min(width, round(math.sqrt(area / ratio)))
            top = int(generator.integers(height - rows + 1))
            left = int(generator.integers(width - columns + 1))
            yield number, slice(top, top + rows), slice(left, left + columns), generator

    def _erase(self, images: np.ndarray, positions: np.ndarray) -> None:
        """Fill a rectangle with noise that has the data's mean and spread."""
        mean, std = (255 * np.array(values, np.float32) for values in (self.preprocessing.mean, self.preprocessing.std))
        limits = (0.0, 255.0)
        if self.preprocessing.depth:
            mean, std = (np.resize(values, images.shape[3]) for values in self.preprocessing.levels)
            limits = (-math.inf, math.inf)
        for number, rows, columns, generator in self.erasures(positions):
            erased = images[number, rows, columns]
            noise = generator.standard_normal((*erased.shape[:2], len(mean)), dtype=np.float32)
            erased[:] = (noise * std + mean).clip(*limits)


def make_policies(settings: AugmentSettings, preprocessing: Preprocessing) -> dict[str, Policy]:
    """Make the augmentations that come from torchvision and timm. They change colours, and work on 8 bits."""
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


def flipped(picture: Picture, flip: bool) -> Any:
    if not flip:
        return picture
    return picture[:, ::-1] if isinstance(picture, np.ndarray) else picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def stack_with_policies(
    pictures: Iterable[Picture],
    policies: dict[str, Policy],
    preprocessing: Preprocessing,
    seed: int,
    positions: np.ndarray,
) -> np.ndarray:
    if not policies:
        return stack(pictures, preprocessing)
    black, white = preprocessing.pixel_range or (0, 255)
    level = (white - black) / 255
    if preprocessing.depth:
        pictures = (_eight_bits((np.asarray(picture) - black) / level) for picture in pictures)
    for name, policy in policies.items():
        pictures = seeded(policy, pictures, draws.keys(seed, name, positions).tolist())
    if preprocessing.depth:
        pictures = (np.asarray(picture)[..., : preprocessing.bands] * level + black for picture in pictures)
    with global_generators_restored():
        return stack(pictures, preprocessing)


def _eight_bits(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(np.broadcast_to(levels, (*levels.shape[:2], 3))).clip(0, 255).astype(np.uint8))


def seeded(policy: Policy, pictures: Iterable[Any], keys: list[int]) -> Iterator[Any]:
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
def global_generators_restored() -> Iterator[None]:
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def stack(pictures: Iterable[Picture], preprocessing: Preprocessing) -> np.ndarray:
    if preprocessing.depth:
        return np.stack([np.asarray(picture, dtype=np.float32) for picture in pictures])
    pixels = bytearray().join([picture.tobytes() for picture in pictures])
    return np.frombuffer(pixels, dtype=np.uint8).reshape(-1, *preprocessing.size, 3)
