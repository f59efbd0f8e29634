"""What the libraries' policies would do to each image, as calls of `operators.py`.

The libraries themselves make the draws, from the same seeds as in `augmentation.py`. Their operations are replaced by
ones that only take a note. So an image gets the same operations, of the same strength, on the host and on the device.
"""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from couplformer.preprocessing import Preprocessing
from couplformer.training import draws
from couplformer.training.augmentation import Policy, global_generators_restored, seeded
from couplformer.training.device.operators import FIXED_POINT_BITS

Note = tuple[str, float, Image.Resampling]  # an operation under timm's name, its argument and its interpolation
LEVELS = np.arange(256, dtype=np.uint8)
NEAREST = Image.Resampling.NEAREST


@dataclass(frozen=True)
class Call:
    """One operator on some of a batch's images."""

    operator: str
    numbers: np.ndarray
    arguments: np.ndarray  # a row for each of those images


class NotedPolicies:
    def __init__(self, policies: dict[str, Policy], preprocessing: Preprocessing, seed: int) -> None:
        self.policies = {name: _noting(policy, preprocessing.size) for name, policy in policies.items()}
        self.preprocessing = preprocessing
        self.seed = seed

    def calls(self, positions: np.ndarray) -> list[Call]:
        """Group all images' first operations by operator, then their second ones, and so on."""
        notes: list[list[Note]] = [[] for _ in positions]
        with global_generators_restored():
            for name, policy in self.policies.items():
                notes = list(seeded(policy, notes, draws.keys(self.seed, name, positions).tolist()))
        groups: dict[tuple[int, str], dict[int, np.ndarray]] = defaultdict(dict)
        size, fill = self.preprocessing.size, self.preprocessing.fill
        for number, own in enumerate(notes):
            for turn, note in enumerate(own):
                operator, arguments = translated(note, size, fill)
                groups[turn, operator][number] = arguments
        return [
            Call(operator, np.array(list(rows)), np.array(list(rows.values())))
            for (_, operator), rows in sorted(groups.items())
        ]


def _noting(policy: Any, size: tuple[int, int]) -> Callable[[list[Note]], list[Note]]:
    """Make a policy that takes a list in place of an image, and adds its operations to the list."""
    if isinstance(policy, v2.AutoAugment):
        return _NotingAutoAugment(policy.policy, size)
    if isinstance(policy, v2.ColorJitter):
        return _NotingColorJitter(policy)
    policy = copy.deepcopy(policy)
    for operation in policy.ops:
        operation.aug_fn = functools.partial(_note, operation.aug_fn.__name__)
    return policy


def _note(name: str, notes: list[Note], value: float = 0, *, resample: Image.Resampling, fillcolor: Any) -> list[Note]:
    return [*notes, (name, value, resample)]


class _NotingAutoAugment(v2.AutoAugment):
    def __init__(self, policy: v2.AutoAugmentPolicy, size: tuple[int, int]) -> None:
        super().__init__(policy)
        self.blank = torch.zeros((), dtype=torch.uint8).expand(3, *size)  # the policy reads only the size
        self.noted: list[Note] = []

    def forward(self, notes: list[Note]) -> list[Note]:
        self.noted.clear()
        super().forward(self.blank)
        return notes + self.noted

    def _apply_image_or_video_transform(self, image: Any, name: str, magnitude: float, *_: Any, **__: Any) -> Any:
        self.noted.append((*in_timms_terms(name, magnitude), NEAREST))
        return image


def in_timms_terms(name: str, magnitude: float) -> tuple[str, float]:
    """Restate one of the operations of torchvision's AutoAugment."""
    if name in ("Brightness", "Color", "Contrast", "Sharpness"):
        return name.lower(), 1 + magnitude
    if name in ("TranslateX", "TranslateY"):
        return f"translate_{name[-1].lower()}_abs", -int(magnitude)
    if name == "Solarize":
        return "solarize", 255 * magnitude
    return {"ShearX": "shear_x", "ShearY": "shear_y", "AutoContrast": "auto_contrast"}.get(
        name, name.lower()
    ), magnitude


class _NotingColorJitter(torch.nn.Module):
    def __init__(self, jitter: v2.ColorJitter) -> None:
        super().__init__()
        self.jitter = jitter

    def forward(self, notes: list[Note]) -> list[Note]:
        drawn = self.jitter.make_params([])
        steps = [("brightness", "brightness"), ("contrast", "contrast"), ("color", "saturation")]
        in_turn = [steps[index] for index in drawn["fn_idx"].tolist() if index < len(steps)]  # the fourth is the hue
        return notes + [(name, drawn[f"{key}_factor"], NEAREST) for name, key in in_turn]


def translated(note: Note, size: tuple[int, int], fill: tuple[int, ...]) -> tuple[str, np.ndarray]:
    """Return the operator that carries out a noted operation, and its arguments."""
    name, value, resample = note
    if name in ("auto_contrast", "equalize", "color", "contrast", "sharpness"):
        return name, np.array(value, dtype=np.float32)
    if name == "desaturate":
        return "color", np.array(min(1, max(0, 1 - value)), dtype=np.float32)
    if name == "gaussian_blur":
        return "box_blurs", np.array(_box_radius(value), dtype=np.float32)
    if not name.startswith(("shear", "translate", "rotate")):
        return "look_up", _table(name, value)
    a, b, c, d, e, f = _matrix(name, value, size)
    if resample != NEAREST:
        return f"warp_{resample.name.lower()}", np.array([a, b, c, d, e, f, *fill], dtype=np.float32)
    from_centres = (a, b, c + a / 2 + b / 2, d, e, f + d / 2 + e / 2)
    fixed = [math.floor(term * (1 << FIXED_POINT_BITS) + 0.5) for term in from_centres]
    return "warp_nearest", np.array([*fixed, *fill], dtype=np.int64)


def _table(name: str, value: float) -> np.ndarray:
    if name == "invert":
        return 255 - LEVELS
    if name == "posterize":
        return LEVELS & (256 - (256 >> min(8, max(0, int(value)))))
    if name == "solarize":
        return np.where(value > LEVELS, LEVELS, 255 - LEVELS)
    if name == "solarize_add":
        return np.where(LEVELS < 128, LEVELS + int(value), LEVELS)  # timm adds at most 128
    if name == "brightness":
        return (LEVELS * np.float32(value)).clip(0, 255).astype(np.uint8)
    raise ValueError(f"the augmentation {name} has no batched form; set data.decode=loader")


def _matrix(name: str, value: float, size: tuple[int, int]) -> tuple[float, ...]:
    """Return the affine map from a point of the result to its source."""
    height, width = size
    if name == "rotate":
        cos, sin = math.cos(math.radians(value)), math.sin(math.radians(value))
        x, y = width / 2, height / 2
        return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y
    return {
        "shear_x": (1, value, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, value, 1, 0),
        "translate_x_abs": (1, 0, value, 0, 1, 0),
        "translate_y_abs": (1, 0, 0, 0, 1, value),
        "translate_x_rel": (1, 0, value * width, 0, 1, 0),
        "translate_y_rel": (1, 0, 0, 0, 1, value * height),
    }[name]


def _box_radius(sigma: float) -> float:
    """Find the radius at which three box blurs have the variance of a Gaussian."""
    variance = sigma**2 / 3
    whole = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    return whole + (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) ** 2))
