"""Every recipe key, typed. docs/recipes.md says what each one means."""

import re
import warnings
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from couplformer.models import factory
from couplformer.saved import LOADER_ARGUMENTS
from couplformer.training.settings import (
    AugmentSettings,
    DetectionSettings,
    DistillSettings,
    SegmentationSettings,
    Settings,
    TrainSettings,
)
from data_prep.cache import DEFAULT_LIMIT
from pipelines.runtime.config.keys import flatten, is_operational, unseen_character
from pipelines.runtime.locations import ARTIFACTS

DEFAULT_TASK = "classification"
AUTO = "auto"  # as `model.name`: whatever `model.init` is
Side = Annotated[int, Field(ge=1, le=8192)]
Spread = Annotated[float, Field(gt=0)]


class DataSettings(Settings):
    path: str = Field(min_length=1)
    image_size: Side | tuple[Side, Side] | None = None
    crop_pct: float | None = Field(default=None, gt=0, le=1)
    fit: Literal["crop", "squash", "pad"] | None = None
    mean: tuple[float, ...] | None = Field(default=None, min_length=1)
    std: tuple[Spread, ...] | None = Field(default=None, min_length=1)
    holdout: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = 0.0
    draw: Literal["content", "stratified"] | None = None
    balanced: bool = False
    ignore: int | None = Field(default=255, ge=0, le=255)
    loader_workers: int | None = Field(default=None, ge=0, le=256)
    decode: Literal["loader", "device", "auto"] = "loader"
    shuffle_window: int | None = Field(default=None, ge=2)
    cache_gb: float | None = Field(default=None, ge=0)

    @property
    def cache_bytes(self) -> int:
        return DEFAULT_LIMIT if self.cache_gb is None else int(self.cache_gb * 2**30)


class ModelSettings(Settings):
    """`name`, `init`, and any argument of that timm model."""

    model_config = ConfigDict(extra="allow")
    name: str = "couplformer_micro"
    init: str | None = Field(default=None, min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _named_by_its_start(cls, given: Any) -> Any:
        return {"name": AUTO} | given if isinstance(given, dict) and given.get("init") else given

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def model_post_init(self, context: Any) -> None:
        if refused := (LOADER_ARGUMENTS | {"features_only"}) & set(self.arguments):
            raise ValueError(f"a recipe cannot set model.{min(refused)}; model.init starts from trained weights")
        if empty := [key for key, value in self.arguments.items() if value is None]:  # timm would drop it silently
            raise ValueError(f"model.{empty[0]} has no value; to turn something off, write none or 0")


class AnalysisSettings(Settings):
    track: bool = False
    images: int = Field(default=256, ge=1)


class RaySettings(Settings):
    address: str | None = None
    workers: int | None = Field(default=None, ge=1)
    gpu: bool | Literal["auto"] = "auto"
    cpus_per_worker: int | None = Field(default=None, ge=1)
    max_failures: int = Field(default=3, ge=0)
    wait_minutes: float = Field(default=30.0, gt=0)
    hang_minutes: float = Field(default=20.0, gt=0, le=10**5)


# pydantic mistakes the `register` of abstract classes, which no instance has, for an attribute that this one hides.
warnings.filterwarnings("ignore", 'Field name "register" in "MlflowSettings"')


class MlflowSettings(Settings):
    uri: str | None = None
    experiment: str = Field(default="couplformer", min_length=1, max_length=200)
    tags: dict[str, str] = {}
    register: str | None = None

    @field_validator("register")
    @classmethod
    def _name_and_alias(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"\w[\w.-]{0,199}(@(?!(?i:latest|v\d+)$)[\w-]{1,200})?", text):
            raise ValueError("must be NAME or NAME@alias, of letters, digits, - and _; `latest` and v1 are no aliases")
        return text

    @field_validator("tags", mode="before")
    @classmethod
    def _as_text(cls, tags: Any) -> Any:
        return {str(key): str(value) for key, value in tags.items()} if isinstance(tags, dict) else tags


class Recipe(Settings):
    name: str | None = None
    storage: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    task: str = DEFAULT_TASK  # `tasks/checks.py` checks it, and that the other keys apply to it
    data: DataSettings
    model: ModelSettings = ModelSettings()
    detection: DetectionSettings = DetectionSettings()
    segmentation: SegmentationSettings = SegmentationSettings()
    augment: AugmentSettings = AugmentSettings()
    distill: DistillSettings = DistillSettings()
    train: TrainSettings = TrainSettings()
    analysis: AnalysisSettings = AnalysisSettings()
    ray: RaySettings = RaySettings()
    mlflow: MlflowSettings = MlflowSettings()

    @field_validator("name")
    @classmethod
    def _one_folder(cls, name: str | None) -> str | None:
        if name is None:
            return None
        if unseen := unseen_character(name):
            raise ValueError(f"must not hold {unseen}")
        if not name or name.startswith((".", "mlflow.", ARTIFACTS)) or "/" in name:
            raise ValueError(f"must be one folder name that does not start with '.', 'mlflow.' or '{ARTIFACTS}'")
        if len(name.encode()) > 200:
            raise ValueError("must be at most 200 bytes long")
        return name

    @model_validator(mode="after")
    def _keys_fit_each_other(self) -> "Recipe":
        train = self.train
        if train.patience and not train.keep_best:
            raise ValueError("train.patience needs train.keep_best, the metric that has to improve")
        if train.freeze_backbone and not self.model.init:
            raise ValueError("train.freeze_backbone needs model.init: there is no trained backbone to keep")
        if self.data.balanced and train.class_weights == "balanced":
            raise ValueError("data.balanced and train.class_weights=balanced would correct the same imbalance twice")
        if self.data.fit in ("pad", "squash") and (self.data.crop_pct or 1) != 1:
            raise ValueError(f"data.fit={self.data.fit} keeps the whole picture; set data.crop_pct=null")
        distill = self.distill
        if not distill.teacher and distill != DistillSettings():
            raise ValueError("the distill keys need distill.teacher, a pretrained timm name or one of your runs")
        if distill.teacher and not (distill.logits or distill.features):
            raise ValueError("with distill.logits=0 and distill.features=0, nothing is learned from the teacher")
        if not distill.labels and not distill.logits:
            raise ValueError("with distill.labels=0 and distill.logits=0, nothing would train the classifier")
        if not distill.labels and (self.data.balanced or train.class_weights):
            raise ValueError("data.balanced and train.class_weights need labels, and distill.labels is 0")
        return self

    @property
    def source_models(self) -> dict[str, str]:
        """The trained models that the run reads, by key."""
        named = {"model.init": self.model.init, "distill.teacher": self.distill.teacher}
        return {key: model for key, model in named.items() if model}

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))


def differences(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    """Find the changed keys that affect what is computed, with their old and new values."""
    # A run may be older than one of its model's arguments.
    defaults = flatten(factory.default_arguments(old.model.name), "model.") if old.model.name == new.model.name else {}
    before = defaults | old.flat()
    after = defaults | new.flat()
    changed = (key for key in sorted(before | after) if before.get(key) != after.get(key))
    return {key: (before.get(key), after.get(key)) for key in changed if not is_operational(key)}
