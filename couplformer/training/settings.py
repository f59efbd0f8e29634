"""The `train` and `augment` sections of a recipe."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TrainSettings(Settings):
    epochs: int = Field(10, ge=1)
    max_steps: int | None = Field(None, ge=1)
    batch_size: int = Field(128, ge=1)
    micro_batch_size: int | None = Field(None, ge=1)
    lr: float = Field(1e-3, gt=0)
    min_lr: float = Field(0.0, ge=0)
    warmup_epochs: float = Field(1.0, ge=0)
    weight_decay: float = Field(0.05, ge=0)
    clip_grad: float | None = Field(1.0, ge=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool = False
    grad_checkpointing: bool = False
    log_every: int = Field(20, ge=1)
    eval_every: int = Field(1, ge=1)
    checkpoint_minutes: float = Field(10.0, ge=0)
    keep_checkpoints: int = Field(3, ge=2)


class AugmentSettings(Settings):
    crop: bool | Literal["pad", "resized"] = True
    crop_padding: int = Field(4, ge=0)
    crop_min_area: float = Field(0.08, gt=0, le=1)
    flip: bool = True
