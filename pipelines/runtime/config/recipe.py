"""The recipe: its sections, the keys that only the commands read, and the rules between keys."""

import re
import warnings
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, field_validator, model_validator

from couplformer_settings.keys import (
    CLASSIFICATION,
    DETECTION,
    SEGMENTATION,
    WHOLE_IMAGE,
    Settings,
    Traits,
    declared_keys,
    key,
    names_code,
)
from couplformer_settings.training import (
    CLASSIFIERS,
    AugmentSettings,
    DetectionSettings,
    DistillSettings,
    SegmentationSettings,
    TrainSettings,
)
from data_prep.cache import DEFAULT_LIMIT
from data_prep.holdout import Fold, Holdout
from data_prep.logins import take_login
from data_prep.selection import Patterns
from pipelines.runtime.config.keys import flatten, unseen_character
from pipelines.runtime.locations import ARTIFACTS

DEFAULT_TASK = CLASSIFICATION
AUTO = "auto"  # as `model.name`: whatever `model.init` is
Side = Annotated[int, Field(ge=1, le=8192)]
Words = Annotated[tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given or ())]


class DataSettings(Settings):
    path: str = key(..., "A prepared dataset, or a source to prepare once under `<storage>/.data`.", min_length=1)
    include: Words = key((), "Of a source, read only the images whose name, folder or path matches, such as `'*.jpg'`.")
    exclude: Words = key((), "Of a source, leave out the files whose name, folder or path matches.")
    image_size: Side | tuple[Side, Side] | None = key(
        None,
        "A side or `[H, W]`, up to 8,192. For detection, the short side and the limit of the long side. "
        "For segmentation, the size of training's crops (512).",
        unset="the model's",
    )
    crop_pct: float | None = key(
        None,
        "Evaluation resizes an image to `image_size / crop_pct` and keeps the centre.",
        unset="0.875 with resized crops, else 1",
        tasks=(WHOLE_IMAGE,),
        gt=0,
        le=1,
    )
    fit: Literal["crop", "squash", "pad"] | None = key(
        None, "`crop`, or `pad` or `squash` to keep the whole picture.", unset="`crop`", tasks=(WHOLE_IMAGE,)
    )
    mean: tuple[float, ...] | None = key(None, "Of each channel, from 0 to 1.", unset="measured", min_length=1)
    std: tuple[PositiveFloat, ...] | None = key(None, "Of each channel, on that scale.", unset="measured", min_length=1)
    holdout: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] | None = key(
        None,
        "The share of `train` to use as `val`, the same for every seed. `auto` means 0.1 if there is no `val`. "
        "0 holds out nothing.",
        unset="the data's",
    )
    draw: Literal["siblings", "content", "stratified"] | None = key(
        None, "How a hold-out is drawn: `siblings`, `content` or `stratified`.", unset="the data's"
    )
    group_pattern: str | None = key(None, "A regular expression that finds each image's group in its path.")
    folds: int | None = key(None, "Cut `train` into this many folds. A sweep's `folds` sets it.", ge=2, le=1000)
    fold: int | None = key(None, "The fold to use as `val`, from 1.", ge=1)
    balanced: bool = key(False, "Draw all classes equally often. An epoch keeps its length.", tasks=CLASSIFIERS)
    repeats: int | None = key(
        None,
        "How often an epoch takes each training image, each time with another crop.",
        unset="more for few or large images",
        tasks=(DETECTION, SEGMENTATION),
        ge=1,
        le=100_000,
    )
    ignore: int | None = key(255, "The mask value that is no class, or `null`.", tasks=(SEGMENTATION,), ge=0, le=255)
    loader_workers: int | None = key(
        None,
        "Loader processes per worker. A GPU that decodes uses at most 4.",
        unset="on a GPU, the cores less one; on a CPU 0, or 1 for remote shards",
        operational=True,
        ge=0,
        le=256,
    )
    decode: Literal["loader", "device", "auto"] = key(
        "loader",
        "Where images are decoded and augmented: `loader`, `device`, or `auto` for a GPU with a JPEG decoder.",
        operational=True,
        tasks=CLASSIFIERS,
    )
    shuffle_window: int | None = key(
        None, "Shuffle only this many samples at a time.", unset="all, unless remote shards outgrow the cache", ge=2
    )
    cache_gb: float | None = key(
        None, "Disk space per node for remote shards.", unset="half of the free disk", operational=True, ge=0
    )

    @property
    def patterns(self) -> Patterns:
        return Patterns(self.include, self.exclude, self.group_pattern)

    @property
    def held_out(self) -> Holdout:
        return Fold(self.fold, self.folds) if self.fold and self.folds else self.holdout

    @model_validator(mode="after")
    def _one_way_to_hold_out(self) -> "DataSettings":
        if (self.fold or self.folds) and not (self.fold and self.folds and self.fold <= self.folds):
            raise ValueError("data.fold goes from 1 to data.folds; to train every fold, run `sweep RECIPE folds=5`")
        if self.folds and self.holdout not in (None, 0, AUTO):
            raise ValueError("a fold takes the place of a hold-out; set data.holdout=null")
        return self

    @field_validator("path")
    @classmethod
    def _without_its_login(cls, path: str) -> str:
        return take_login(path)

    @property
    def cache_bytes(self) -> int:
        return DEFAULT_LIMIT if self.cache_gb is None else int(self.cache_gb * 2**30)


class ModelSettings(Settings):
    model_config = ConfigDict(extra="allow")
    name: str = key(
        "couplformer_micro",
        "Any timm classifier, your own `package.module:Name`, or `auto` for the architecture of `model.init`.",
    )
    init: str | None = key(
        None, "Weights to start from: a run or model folder, `runs:/ID`, or a pretrained timm name.", min_length=1
    )

    @model_validator(mode="before")
    @classmethod
    def _named_by_its_start(cls, given: Any) -> Any:
        return {"name": AUTO} | given if isinstance(given, dict) and given.get("init") else given

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def model_post_init(self, context: Any) -> None:
        if empty := [key for key, value in self.arguments.items() if value is None]:  # timm would drop it silently
            raise ValueError(f"model.{empty[0]} has no value; to turn something off, write none or 0")


class AnalysisSettings(Settings):
    track: bool = key(False, "Measure the locality of attention at each evaluation.")
    images: int = key(256, "How many images to measure it on.", ge=1)


class RaySettings(Settings):
    address: str | None = key(
        None, "`auto` for a running cluster, `host:port`, or `local`.", unset="`$RAY_ADDRESS`, else a private cluster"
    )
    workers: int | None = key(
        None,
        "Training processes. By default a classifier gets no more than can each have 16 images of a batch on a GPU.",
        unset="one per GPU, or up to 8 per CPU node",
        ge=1,
    )
    gpu: bool | Literal["auto"] = key("auto", "`auto` uses GPUs if the cluster has any or can add them.")
    cpus_per_worker: int | None = key(None, "CPU cores for each worker.", unset="an equal share", ge=1)
    max_failures: int = key(3, "How many times in a row to continue after a fault that may pass.", ge=0)
    wait_minutes: float = key(30.0, "How long to wait for a busy or growing cluster.", gt=0)
    hang_minutes: float = key(20.0, "The workers count as hung if none finishes a batch for this long.", gt=0, le=10**5)


# pydantic mistakes the `register` of abstract classes, which no instance has, for an attribute that this one hides.
warnings.filterwarnings("ignore", 'Field name "register" in "MlflowSettings"')


class MlflowSettings(Settings):
    uri: str | None = key(
        None, "A tracking server or database.", unset="`$MLFLOW_TRACKING_URI`, else an SQLite file under `storage`"
    )
    experiment: str = key("couplformer", "The experiment's name; on Databricks, a path.", min_length=1, max_length=200)
    tags: dict[str, str] = key({}, 'Extra tags. In YAML, quote a value such as `"007"` to keep it as text.')
    register: str | None = key(None, "`NAME` or `NAME@alias`: put the finished model in MLflow's registry.")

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
    name: str | None = key(
        None, "The run's folder under `storage`.", unset="the recipe's name and the overrides", operational=True
    )
    storage: str | None = key(
        None,
        "Where runs are kept: a folder, or an `s3://` or `gs://` address, which needs `mlflow.uri`.",
        unset="`$COUPLFORMER_STORAGE`, else `./runs`",
        operational=True,
    )
    seed: int = key(0, "Seeds the initial weights, the sample order, augmentation and dropout.", ge=0, lt=2**63)
    task: str = key(DEFAULT_TASK, "`classification`, `multilabel`, `detection` or `segmentation`.")
    data: DataSettings = key(..., "A run is scored on `val`, or without one on `test`. No choice is made on `test`.")
    model: ModelSettings = key(ModelSettings(), "Any other `model.<argument>` goes to `timm.create_model`.")
    detection: DetectionSettings = key(DetectionSettings(), "The heads of a detector.", tasks=(DETECTION,))
    segmentation: SegmentationSettings = key(SegmentationSettings(), "The head of a segmenter.", tasks=(SEGMENTATION,))
    augment: AugmentSettings = key(
        AugmentSettings(), "Turning one augmentation off leaves the others' draws unchanged.", tasks=(WHOLE_IMAGE,)
    )
    distill: DistillSettings = key(DistillSettings(), "Learning from a teacher.", tasks=(CLASSIFICATION,))
    train: TrainSettings = key(TrainSettings(), "The training loop.")
    analysis: AnalysisSettings = key(AnalysisSettings(), "Locality in training.", tasks=(WHOLE_IMAGE, SEGMENTATION))
    ray: RaySettings = key(RaySettings(), "Where the run trains.", operational=True)
    mlflow: MlflowSettings = key(MlflowSettings(), "Where the run is tracked.", operational=True)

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
        if train.momentum != TrainSettings().momentum and train.optimizer != "sgd":
            raise ValueError("train.momentum needs train.optimizer=sgd; your own takes train.optimizer.momentum")
        if isinstance(train.optimizer, dict) and (taken := train.optimizer.keys() & {"lr", "weight_decay"}):
            raise ValueError(f"train.optimizer.{min(taken)} would be overwritten; set train.{min(taken)}")
        if train.loss and (train.class_weights or not self.distill.labels):
            raise ValueError("train.loss takes neither train.class_weights nor distill.labels=0")
        if self.augment.custom and self.data.decode == "device":
            raise ValueError("augment.custom runs in the loader; set data.decode=loader")
        if train.freeze_backbone and not self.model.init:
            raise ValueError("train.freeze_backbone needs model.init: there is no trained backbone to keep")
        if not train.epochs and (self.task not in CLASSIFIERS or train.fit_head is False):
            raise ValueError("train.epochs=0 trains nothing but a classifier's fitted head; give it one or more")
        if (train.fit_head or not train.epochs) and (not self.model.init or self.distill.teacher):
            raise ValueError("train.fit_head and train.epochs=0 need model.init, and take no distill.teacher")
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

    @property
    def code_references(self) -> list[Any]:
        """The values that name the user's own code."""
        model = self.model
        values = (
            model.name,
            model.arguments.get("attention"),
            self.augment.custom,
            self.train.loss,
            self.train.optimizer,
        )
        return list(filter(names_code, values))

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))


TRAITS = {name: traits for name, _, traits in declared_keys(Recipe)}
TEXT_KEYS = {name for name, field, _ in declared_keys(Recipe) if field.annotation in (str, str | None)}
DEFAULTS = Recipe(data=DataSettings(path="-")).flat()


def traits_of(key: str) -> Traits:
    """Look a dotted key up. A model's argument or a tag has the traits of its section."""
    return TRAITS.get(key) or TRAITS.get(key.partition(".")[0]) or Traits()


def is_operational(key: str) -> bool:
    return traits_of(key).operational


def differences(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    """Find the changed keys that affect what is computed, with their old and new values."""
    before = old.flat()
    after = new.flat()
    changed = (key for key in sorted(before | after) if before.get(key) != after.get(key))
    return {key: (before.get(key), after.get(key)) for key in changed if not is_operational(key)}
