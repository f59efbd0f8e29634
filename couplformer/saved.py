"""A saved model: `model.safetensors` and `config.json`. Opening one runs stored code only if told to trust it."""

import contextlib
import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import nn

from couplformer import user_code
from couplformer.errors import CouplformerError
from couplformer.models.initialisation import WithoutRandomWeights
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.registry import definition_named

FORMAT_VERSION = 2
OPTIONAL_KEYS = (
    "segmenter",
    "thresholds",
    "negative_class",
    "data_draw",
    "data_fold",
    "trained_on",
    "is_head_only",
    "code",
)  # stored only if used
Draw = Literal["siblings", "content", "stratified"]
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
CLASSIFICATION = "classification"
# `timm.create_model` would take these as files to unpickle or addresses to fetch.
LOADER_ARGUMENTS = frozenset(
    {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir", "pretrained_path"}
)


@dataclass(frozen=True)
class ModelConfig:
    name: str
    arguments: dict[str, Any]
    preprocessing: Preprocessing
    classes: list[str]
    task: str = CLASSIFICATION
    data_fingerprint: str | None = None
    data_holdout: float = 0.0
    detector: dict[str, Any] | None = None  # the heads' arguments; `name` and `arguments` are then the backbone's
    category_ids: list[int] | None = None  # the training data's own number for each class
    threshold: float | None = None  # of two classes, the second is the answer if its probability is above this
    thresholds: list[float] | None = None  # of a multi-label model: the probability above which each label is given
    segmenter: dict[str, Any] | None = None  # its head, its tile and what it ignores; `name` is then the backbone's
    data_draw: Draw | None = None  # how `val` was taken from the training images, if it was
    data_fold: list[int] | None = None  # if `val` was a fold: its number, and the number of folds
    trained_on: str | None = field(default=None, repr=False)  # a digest of each image, its ancestors' included
    is_head_only: bool = False  # whether nothing but its last layer has learned from those images
    code: user_code.Code = field(default_factory=dict, repr=False)  # the user's modules that the model imports

    @property
    def code_names(self) -> list[str]:
        """The user's own classes or functions that building the model calls."""
        return list(filter(None, map(user_code.name_of, (self.name, self.arguments.get("attention")))))

    # The answer below `threshold`, which then holds for the likeliest other class against this one
    negative_class: str | None = None

    @property
    def negative(self) -> int | None:
        return None if self.negative_class is None else self.classes.index(self.negative_class)

    @property
    def head_settings(self) -> dict[str, Any] | None:
        """The settings of the heads on a backbone, or None for a plain timm model."""
        return self.detector or self.segmenter

    @property
    def holdout_draw(self) -> Draw:
        return self.data_draw or "stratified"

    @property
    def has_unlisted_images(self) -> bool:
        """Tell whether it was trained here, on images that `trained_on` does not list."""
        return bool(self.data_fingerprint and not self.trained_on)

    @property
    def offsets(self) -> list[float]:
        """What to subtract from a classifier's logits so that the largest is the answer."""
        if self.threshold is None:
            return [0.0] * len(self.classes)
        margin = margin_of(self.threshold)
        return [0.0 if label == (self.negative or 0) else margin for label in range(len(self.classes))]

    def decide(self, logits: torch.Tensor) -> torch.Tensor:
        """Choose each image's label from a classifier's logits."""
        if self.task != CLASSIFICATION:
            raise CouplformerError(f"only a classifier has one label to decide on, and this model is for {self.task}")
        return (logits if self.threshold is None else logits - logits.new_tensor(self.offsets)).argmax(-1)

    def given(self, logits: torch.Tensor) -> torch.Tensor:
        """Tell from a multi-label model's logits whether each image has each label."""
        return logits > logits.new_tensor(list(map(margin_of, self.thresholds or ())))

    def to_json(self) -> bytes:
        stored = {key: value for key, value in asdict(self).items() if value or key not in OPTIONAL_KEYS}
        stored["preprocessing"] = self.preprocessing.as_dict()
        return json.dumps({"format_version": FORMAT_VERSION, **stored}, indent=2, ensure_ascii=False).encode()

    @classmethod
    def read(cls, file: Path) -> "ModelConfig":
        return cls.from_json(file.read_bytes(), file)

    @classmethod
    def from_json(cls, content: bytes | str, file: object) -> "ModelConfig":
        try:
            stored = json.loads(content)
            version = stored.pop("format_version")
            if version in range(1, FORMAT_VERSION + 1):
                stored = _upgraded(stored)
                stored["preprocessing"] = Preprocessing.from_dict(stored["preprocessing"])
                return cls(**stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CouplformerError(f"{file} is not the configuration of a saved model: {error!r}") from error
        raise CouplformerError(f"{file} has model format {version}; this version reads {FORMAT_VERSION}. Upgrade it.")


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Complete the configuration of a model that version 0.1.0 trained, which had only one way to read data."""
    if not stored.get("data_fingerprint") or stored.get("trained_on"):
        return stored
    preprocessing = {"scales_by_type": not stored["preprocessing"].get("pixel_range")} | stored["preprocessing"]
    return {"data_draw": "stratified"} | stored | {"preprocessing": preprocessing}


def build(config: ModelConfig) -> nn.Module:
    """Build the model that a configuration describes, with new weights."""
    with user_code.using(config.code):
        return definition_named(config.task).build(config)


def margin_of(threshold: float) -> float:
    """Compute by how much the second logit must exceed the first for its probability to exceed `threshold`."""
    return math.log(threshold) - math.log1p(-threshold)


def plain_tensors(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Make copies that safetensors accepts: on the CPU, contiguous, and sharing no memory."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in state.items()}


def model_files(model: nn.Module, config: ModelConfig) -> dict[str, bytes]:
    """Return the files of a model folder, in the order to write them: the configuration marks it as complete."""
    return {WEIGHTS: safetensors.torch.save(plain_tensors(model.state_dict())), CONFIG: config.to_json()}


def model_folder(path: str | os.PathLike[str]) -> Path:
    """Find the model folder at `path`, which may also be a run folder."""
    given = Path(path).expanduser()
    for folder in (given, given / "model"):
        if (folder / CONFIG).is_file():
            return folder
    if (given / "recipe.yaml").is_file():
        raise CouplformerError(f"the run {given} has no model yet; repeat its train command to finish it")
    raise CouplformerError(f"{given} {'is not a run or model folder' if given.exists() else 'does not exist'}")


def safe_config(folder: Path, trust_code: bool) -> ModelConfig:
    """Read a configuration, and refuse it if building its model would run code that the caller has not agreed to."""
    config = ModelConfig.read(folder / CONFIG)
    if refused := LOADER_ARGUMENTS & set(config.arguments):
        raise CouplformerError(f"{folder / CONFIG} sets {', '.join(sorted(refused))}, which a saved model may not")
    if config.code_names and not trust_code and os.environ.get("COUPLFORMER_TRUST_CODE") != "1":
        raise CouplformerError(
            f"this model would run {' and '.join(config.code_names)}. If you trust that code, pass --trust-code "
            "(in Python, trust_code=True; for MLflow and model.init, set COUPLFORMER_TRUST_CODE=1)."
        )
    return config


def load(path: str | os.PathLike[str], trust_code: bool = False) -> nn.Module:
    """Load the model of a run folder or a `model/` folder, in eval mode. Its `config` has preprocessing and classes.

    A model with code of its own runs the copy that it was trained with, and so is loaded only with `trust_code`.
    """
    folder = model_folder(path)
    config = safe_config(folder, trust_code)
    # A user's code may keep something that it derives from its first weights.
    building = contextlib.nullcontext() if config.code_names else WithoutRandomWeights()
    with torch.random.fork_rng(devices=[]), building:  # loading should not move the caller's random stream
        model = build(config)
    try:
        model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise CouplformerError(f"{folder / WEIGHTS} cannot be loaded: {error}") from error
    return attach_config(model, config).eval()


def attach_config(model: nn.Module, config: ModelConfig) -> nn.Module:
    """Set `model.config`, and tell timm's `resolve_data_config` the same."""
    preprocessing = config.preprocessing
    model.config = config  # type: ignore[assignment]
    model.pretrained_cfg = model.default_cfg = {  # type: ignore[assignment]
        **{key: value for key, value in getattr(model, "pretrained_cfg", {}).items() if not key.startswith("test_")},
        "input_size": (preprocessing.channels, *preprocessing.size),
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "crop_pct": preprocessing.crop_pct,
        "crop_mode": {"squash": "squash", "pad": "border"}.get(preprocessing.fit, "center"),
        "interpolation": preprocessing.interpolation,
        "num_classes": len(config.classes),
        "label_names": config.classes,
    }
    return model


def config_of(model: nn.Module) -> ModelConfig:
    if not isinstance(config := getattr(model, "config", None), ModelConfig):
        raise CouplformerError("this needs a model from `couplformer.load`, which knows its preprocessing and classes")
    return config
