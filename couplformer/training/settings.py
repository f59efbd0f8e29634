"""The `train`, `augment`, `distill`, `detection` and `segmentation` sections of a recipe."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from timm.data import rand_augment_transform

USUAL_STRENGTHS = {"color_jitter": 0.4, "erase": 0.25, "mixup": 0.8, "cutmix": 1.0, "label_smoothing": 0.1}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TrainSettings(Settings):
    epochs: int = Field(default=10, ge=1, le=10**9)
    max_steps: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=128, ge=1, le=2**20)
    micro_batch_size: Annotated[int, Field(ge=1)] | Literal["auto"] | None = None
    optimizer: Literal["adamw", "muon"] = "adamw"
    schedule: Literal["cosine", "linear"] = "cosine"
    lr: float = Field(default=1e-3, gt=0)
    min_lr: float = Field(default=0.0, ge=0)
    warmup_epochs: float = Field(default=1.0, ge=0)
    warmup_steps: int | None = Field(default=None, ge=0)
    lr_drops: list[Annotated[float, Field(gt=0, lt=1)]] | None = None
    weight_decay: float = Field(default=0.05, ge=0)
    clip_grad: float | None = Field(default=1.0, ge=0)
    layer_decay: float = Field(default=1.0, gt=0, le=1)
    image_scales: list[Annotated[float, Field(gt=0, le=1)]] | None = Field(default=None, min_length=1, max_length=100)
    ema: float | None = Field(default=None, gt=0, lt=1)
    freeze_backbone: bool = False
    class_weights: Literal["balanced"] | list[Annotated[float, Field(gt=0)]] | None = None
    threshold: Annotated[bool, Field(strict=True)] | Annotated[float, Field(gt=0, lt=1)] = False
    keep_best: str | None = Field(default=None, min_length=1)
    best_mode: Literal["auto", "max", "min"] = "auto"
    patience: int | None = Field(default=None, ge=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    backend: Literal["auto", "native", "triton", "cpu", "eager", "lean", "plain"] = "auto"
    compile: bool = False
    grad_checkpointing: bool = False
    log_every: int = Field(default=20, ge=1)
    eval_every: int = Field(default=1, ge=1)
    checkpoint_minutes: float = Field(default=10.0, ge=0)
    keep_checkpoints: int = Field(default=3, ge=2)

    @property
    def micro_batch_limit(self) -> int | None:
        """`micro_batch_size` if it is a number. Only a worker can turn `auto` into one."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size


class DistillSettings(Settings):
    """`labels`, `logits` and `features` weigh the three terms of the loss."""

    teacher: str | None = Field(default=None, min_length=1)
    labels: float = Field(default=1.0, ge=0)
    logits: float = Field(default=1.0, ge=0)
    features: float = Field(default=0.0, ge=0)
    temperature: float = Field(default=1.0, gt=0)


class DetectionSettings(Settings):
    masks: bool | Literal["auto"] = "auto"
    min_scale: float = Field(default=0.6, gt=0, le=1)
    channels: int = Field(default=256, ge=1, le=2048)
    smallest_anchor: int = Field(default=32, ge=1, le=8192)
    proposals: int = Field(default=1000, ge=1, le=100_000)
    sampled_boxes: int = Field(default=512, ge=4, le=100_000)
    max_objects: int = Field(default=100, ge=1, le=100_000)


class SegmentationSettings(Settings):
    head: Literal["light", "upernet"] = "light"
    channels: int = Field(default=96, ge=16, le=2048, multiple_of=16)
    short_side: int | None = Field(default=None, ge=1, le=8192)
    min_scale: float = Field(default=0.5, ge=0.01)
    max_scale: float = Field(default=2.0, le=100)
    tile: int = Field(default=512, ge=64, le=16384)

    @model_validator(mode="after")
    def _scales_in_order(self) -> "SegmentationSettings":
        if self.min_scale > self.max_scale:
            raise ValueError("segmentation.min_scale must not be above segmentation.max_scale")
        return self


class AugmentSettings(Settings):
    crop: bool | Literal["pad", "resized"] = True
    crop_padding: int = Field(default=4, ge=0, le=8192)
    crop_min_area: float = Field(default=0.08, gt=0, le=1)
    flip: bool = True
    auto_augment: bool | Literal["cifar10", "imagenet", "svhn"] = False
    rand_augment: bool | str = False
    color_jitter: float = Field(default=0.0, ge=0, le=1)
    erase: float = Field(default=0.0, ge=0, le=1)
    mixup: float = Field(default=0.0, ge=0)
    cutmix: float = Field(default=0.0, ge=0)
    mix_probability: float = Field(default=1.0, ge=0, le=1)
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)

    @field_validator("rand_augment")
    @classmethod
    def _known_to_timm(cls, value: bool | str) -> bool | str:
        try:
            if isinstance(value, str):
                rand_augment_transform(value, {})
        except (AssertionError, ValueError, KeyError):
            raise ValueError("should be true, false or one of timm's strings, such as rand-m9-mstd0.5-inc1") from None
        return value

    @field_validator("color_jitter", "erase", "mixup", "cutmix", "label_smoothing", mode="before")
    @classmethod
    def _true_is_the_usual_strength(cls, value: object, info: ValidationInfo) -> object:
        return USUAL_STRENGTHS[str(info.field_name)] if value is True else value
