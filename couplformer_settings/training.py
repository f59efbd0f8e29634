"""The `train`, `augment`, `distill`, `detection` and `segmentation` sections of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StrictBool, model_validator

from couplformer_settings.keys import (
    CLASSIFICATION,
    DETECTION,
    MULTILABEL,
    SEGMENTATION,
    WHOLE_IMAGE,
    Settings,
    code_or,
    key,
)

CLASSIFIERS = (CLASSIFICATION, MULTILABEL)
Fraction = Annotated[float, Field(gt=0, lt=1)]
UserCode = Annotated[str | dict[str, Any] | None, code_or()]
Scale = Annotated[float, Field(gt=0, le=1)]


class TrainSettings(Settings):
    epochs: int = key(
        10, "Passes over the training split. With 0, a classifier only gets a fitted head.", ge=0, le=10**9
    )
    max_steps: int | None = key(None, "End after this many steps. The schedule is fitted to the shorter run.", ge=1)
    batch_size: int = key(128, "The global batch size, for any number of workers.", ge=1, le=2**20)
    micro_batch_size: PositiveInt | Literal["auto"] | None = key(
        None,
        "The most images that a worker processes at once, or `auto` to find what fits. "
        "Gradients accumulate up to the global batch. Batch norm sees one micro-batch at a time.",
        operational=True,
    )
    loss: UserCode = key(
        None, "Your own loss, as `package.module:Name`.", unset="cross-entropy", tasks=(*CLASSIFIERS, SEGMENTATION)
    )
    optimizer: Annotated[str | dict[str, Any], code_or("adamw", "sgd", "muon")] = key(
        "adamw",
        "`adamw`, `sgd`, your own `package.module:Name`, or `muon` for the hidden weight matrices. "
        "Muon's updates are scaled to the size of AdamW's.",
    )
    momentum: float = key(0.9, "Of `sgd`.", ge=0, lt=1)
    schedule: Literal["cosine", "linear"] = key("cosine", "How the learning rate decays: `cosine` or `linear`.")
    lr: float = key(1e-3, "The peak learning rate.", gt=0)
    min_lr: float = key(0.0, "The learning rate at the end of the schedule.", ge=0)
    warmup_epochs: float = key(1.0, "The length of the linear warm-up. It takes at most half of the run.", ge=0)
    warmup_steps: int | None = key(None, "Replaces `train.warmup_epochs`.", ge=0)
    lr_drops: list[Fraction] | None = key(
        None, "Replaces `train.schedule`: the learning rate drops tenfold at these shares of the run, as `[0.75, 0.9]`."
    )
    weight_decay: float = key(0.05, "Biases, norms and position tables get none.", ge=0)
    clip_grad: float | None = key(1.0, "The largest gradient norm. `null` turns clipping off.", ge=0)
    layer_decay: Scale = key(
        1.0,
        "Each layer's learning rate, as a share of the next layer's. "
        "Under heads, the backbone counts as one layer, and a plain ViT as two.",
        tasks=(WHOLE_IMAGE, DETECTION, SEGMENTATION),
    )
    image_scales: list[Scale] | None = key(
        None,
        "Train on smaller images for equal parts of the run: `[0.5, 1]` halves both sides for the first half.",
        tasks=(WHOLE_IMAGE,),
        min_length=1,
        max_length=100,
    )
    ema: Fraction | None = key(None, "The decay of a moving average of the weights, which is then scored and saved.")
    freeze_backbone: bool = key(
        False, "Train only the last layer, or the heads. It needs `model.init`, and leaves no `last/`."
    )
    fit_head: bool | None = key(
        None,
        "First fit the last layer on frozen features. With `train.keep_best`, it is kept unless an epoch beats it.",
        unset="with `train.keep_best`, for new classes on up to 10,000 images",
        tasks=CLASSIFIERS,
    )
    refit_head: bool = key(
        False, "If no epoch beats the fitted head, fit it again with the held-out images.", tasks=CLASSIFIERS
    )
    class_weights: Literal["balanced"] | list[PositiveFloat] | None = key(
        None,
        "Weights in the loss: one for each class, or `balanced` for the inverse of the class counts. "
        "For masks, `balanced` goes by the root of the pixel counts, up to ten times the commonest class's weight.",
        tasks=(*CLASSIFIERS, SEGMENTATION),
    )
    threshold: StrictBool | Fraction = key(
        False,
        "The decision threshold, for two classes or several labels. `true` chooses it on `val`, and a number sets it.",
        tasks=CLASSIFIERS,
    )
    negative_class: str | None = key(
        None,
        "The class that is not to be flagged. A threshold then decides between it and any other class.",
        tasks=(CLASSIFICATION,),
        min_length=1,
    )
    target_recall: Scale | None = key(None, "Choose the threshold that has this recall on `val`.", tasks=CLASSIFIERS)
    target_precision: Scale | None = key(None, "The same for a precision.", tasks=CLASSIFIERS)
    keep_best: str | None = key(
        None, "A metric. `model/` then holds the best model by that metric, and `last/` the last.", min_length=1
    )
    best_mode: Literal["auto", "max", "min"] = key("auto", "`max` or `min`. `auto` means `min` for a loss only.")
    patience: int | None = key(None, "Stop after this many evaluations without a better `train.keep_best`.", ge=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = key(
        "auto",
        "`fp32`, `bf16` or `fp16`. `auto` means fp32 on a CPU, and on a GPU bf16 if it has that, else fp16. "
        "Evaluation always uses float32.",
    )
    backend: Literal["auto", "triton", "cpu", "eager", "lean", "plain"] = key(
        "auto",
        "`auto` takes the fastest back end that works on every worker, and `eager` the fastest of PyTorch's own forms. "
        "`triton`, `cpu`, `lean` and `plain` insist on one.",
        operational=True,
    )
    compile: bool = key(False, "Use `torch.compile`.", operational=True)
    cuda_graphs: bool = key(True, "On one GPU, replay steps of a fixed shape as a CUDA graph.", operational=True)
    grad_checkpointing: bool = key(False, "Recompute blocks in the backward pass, to save memory.", operational=True)
    log_every: int = key(20, "Steps between two logs of the training metrics.", operational=True, ge=1)
    eval_every: int = key(1, "Epochs between two evaluations.", ge=1)
    checkpoint_minutes: float = key(10.0, "Minutes between checkpoints within an epoch.", operational=True, ge=0)
    keep_checkpoints: int = key(3, "How many checkpoints to keep, from 2.", operational=True, ge=2)

    @model_validator(mode="after")
    def _one_way_to_a_threshold(self) -> "TrainSettings":
        if sum(map(bool, (self.target_recall, self.target_precision, isinstance(self.threshold, float)))) > 1:
            raise ValueError("give only one of train.target_recall, train.target_precision and a train.threshold")
        return self

    @property
    def target_key(self) -> str | None:
        """The key that sets a target for the threshold, if one does."""
        if self.target_recall:
            return "train.target_recall"
        return "train.target_precision" if self.target_precision else None

    @property
    def micro_batch_limit(self) -> int | None:
        """`micro_batch_size` if it is a number. Only a worker can turn `auto` into one."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size


class DistillSettings(Settings):
    teacher: str | None = key(None, "A classifier to learn from, named as in `model.init`.", min_length=1)
    labels: float = key(1.0, "The weight of the labels in the loss. With 0, the data needs none.", ge=0)
    logits: float = key(1.0, "The weight of the teacher's logits.", ge=0)
    features: float = key(0.0, "The weight of the teacher's last features.", ge=0)
    temperature: float = key(1.0, "What both models' logits are divided by.", gt=0)


class DetectionSettings(Settings):
    head: Literal["rcnn", "centres"] = key(
        "rcnn", "`rcnn` is torchvision's. `centres` has no anchors, proposals or masks, and is far quicker on a CPU."
    )
    masks: bool | Literal["auto"] = key("auto", "Mask R-CNN if the data has masks. `false` trains Faster R-CNN.")
    scale: Annotated[float, Field(ge=0.001, le=1000)] | Literal["auto", "fit"] = key(
        "auto",
        "The factor by which every image is resized. Training then takes crops of `data.image_size`, and prediction "
        "tiles. `fit` resizes each image to `data.image_size` instead. `auto` goes by the objects' sizes.",
    )
    min_scale: Scale = key(0.6, "Training rescales an image further, by a factor from this one upwards.")
    max_scale: float = key(1.0, "The largest such factor.", ge=1, le=4)
    crops: int | None = key(None, "How many crops a step takes of each image.", unset="up to 3", ge=1, le=64)
    tile: int | None = key(
        None, "The longest side that the model takes in one pass.", unset="from the crops", ge=64, le=16384
    )
    overlap: int | None = key(
        None, "Of two tiles, in the pixels that the model sees.", unset="1.5 times the longest object", ge=1, le=4096
    )
    channels: int = key(256, "The width of the heads. R-CNN's box head has four times.", ge=1, le=2048)
    smallest_anchor: int = key(32, "In pixels. It doubles at each of the pyramid's five levels.", ge=1, le=8192)
    proposals: int = key(1000, "Region proposals per image.", ge=1, le=100_000)
    sampled_boxes: int = key(512, "How many of an image's proposals the heads train on.", ge=4, le=100_000)
    max_objects: int = key(
        100,
        "The most objects that are reported for an image, or for a tile. Unless it is set, it rises to twice the most "
        "that training has there, and `detection.proposals` to at least twice that.",
        ge=1,
        le=100_000,
    )


class SegmentationSettings(Settings):
    head: Literal["light", "upernet"] = key("light", "`light` or `upernet`.")
    channels: int = key(96, "The head's width, a multiple of 16.", ge=16, le=2048, multiple_of=16)
    short_side: int | None = key(None, "Resize every image to this short side, also in prediction.", ge=1, le=8192)
    min_scale: float = key(0.5, "The least factor by which training rescales an image.", ge=0.01)
    max_scale: float = key(2.0, "The largest such factor.", le=100)
    tile: int = key(512, "The longest side that the model takes in one pass.", ge=64, le=16384)

    @model_validator(mode="after")
    def _scales_in_order(self) -> "SegmentationSettings":
        if self.min_scale > self.max_scale:
            raise ValueError("segmentation.min_scale must not be above segmentation.max_scale")
        return self


def _strength(meaning: str, usual: float, **traits: Any) -> Any:
    """Declare the strength of an augmentation that is off by default, and that `true` turns on."""
    field = key(0.0, f"{meaning} `true` means {usual}.", ge=0, **traits)
    field.metadata.append(BeforeValidator(lambda value: usual if value is True else value))
    return field


class AugmentSettings(Settings):
    crop: bool | Literal["pad", "resized"] = key(
        False,
        "`pad` shifts the image, and `resized` is Inception's random resized crop. "
        "`true` means `pad` up to 64 pixels and `resized` above. Setting one of the next two keys turns it on.",
    )
    crop_padding: int = key(4, "The largest shift of `pad`, in pixels.", ge=0, le=8192)
    crop_min_area: Scale = key(0.08, "The smallest share of the image that `resized` keeps.")
    flip: bool = key(False, "Mirror half of the images.", tasks=(WHOLE_IMAGE, DETECTION, SEGMENTATION))
    auto_augment: bool | Literal["cifar10", "imagenet", "svhn"] = key(
        False,
        "AutoAugment's policy: `cifar10`, `imagenet` or `svhn`. `true` means `cifar10` up to 64 pixels and "
        "`imagenet` above.",
    )
    rand_augment: bool | str = key(False, "One of timm's RandAugment strings. `true` means `rand-m9-mstd0.5-inc1`.")
    color_jitter: float = _strength(
        "Changes to brightness, contrast and saturation.", 0.4, le=1, tasks=(WHOLE_IMAGE, SEGMENTATION)
    )
    custom: UserCode = key(None, "Your own augmentation, as `package.module:Name`.")
    erase: float = _strength("The probability of filling a rectangle with noise.", 0.25, le=1)
    mixup: float = _strength("Mixup's alpha.", 0.8, tasks=CLASSIFIERS)
    cutmix: float = _strength("CutMix's alpha. With Mixup, each pair gets one of the two.", 1.0, tasks=CLASSIFIERS)
    mix_probability: float = key(1.0, "The share of pairs that are mixed.", tasks=CLASSIFIERS, ge=0, le=1)
    label_smoothing: float = _strength("The share that goes to all classes.", 0.1, lt=1, tasks=CLASSIFIERS)

    @model_validator(mode="before")
    @classmethod
    def _crops_if_told_how(cls, given: Any) -> Any:
        is_told = isinstance(given, dict) and given.keys() & {"crop_padding", "crop_min_area"}
        return {"crop": True} | given if is_told else given
