"""Refusing a key that the rest of its recipe leaves without effect.

Only keys that the user has just given are refused. So turning something off does not mean resetting its details.
"""

from collections.abc import Collection, Iterable

from couplformer_settings.keys import names_code
from pipelines.runtime.config.recipe import DEFAULTS, Recipe, is_operational
from pipelines.runtime.errors import UsageError

USUAL = DEFAULTS | {"model.merge": "pool", "model.scale": "length"}
OF_THE_HEAD = (
    *("train.epochs", "train.fit_head", "train.batch_size", "train.loss", "train.class_weights", "train.threshold"),
    *("train.negative_class", "train.target_recall", "train.target_precision", "augment.label_smoothing"),
)
OF_EPOCHS = {
    key
    for key in DEFAULTS
    if key.startswith(("train.", "augment.", "analysis.", "data.balanced", "data.shuffle_window"))
    and not (is_operational(key) or key in OF_THE_HEAD)
}


def idle_keys(recipe: Recipe) -> dict[str, str]:
    """Find the keys whose value is not the default and yet changes nothing, each with the reason."""
    model, augment, train = recipe.model, recipe.augment, recipe.train
    has_tag = "." in model.name and ":" not in model.name
    attention = model.arguments.get("attention", "coupled")
    uncoupled = (
        names_code(attention) or "coupled" not in attention,
        "it applies to coupled attention, and the model has none",
    )
    no_rcnn = recipe.detection.head != "rcnn", "it needs detection.head=rcnn"
    no_scale = recipe.detection.scale == "fit", "with detection.scale=fit an image is neither cropped nor tiled"
    rules = {
        "model.name": (
            has_tag and not model.init,
            f"it would train from random weights. For the pretrained ones, write model.init={model.name}",
        ),
        "model.merge": uncoupled,
        "model.scale": uncoupled,
        "augment.crop_padding": (augment.crop in (False, "resized"), "it needs augment.crop=pad"),
        "augment.crop_min_area": (augment.crop in (False, "pad"), "it needs augment.crop=resized"),
        "augment.mix_probability": (not (augment.mixup or augment.cutmix), "it needs augment.mixup or augment.cutmix"),
        "train.warmup_epochs": (train.warmup_steps is not None, "train.warmup_steps replaces it; set that to null"),
        "train.schedule": (train.lr_drops is not None, "train.lr_drops replaces it; set that to null"),
        "train.best_mode": (not train.keep_best, "it needs train.keep_best"),
        **{f"detection.{key}": no_rcnn for key in ("smallest_anchor", "proposals", "sampled_boxes")},
        **{f"detection.{key}": no_scale for key in ("crops", "tile", "overlap")},
        "train.refit_head": (
            not train.keep_best or train.fit_head is False,
            "it needs train.keep_best and a fitted head",
        ),
        "distill.temperature": (not recipe.distill.logits, "it needs distill.logits above 0"),
        "analysis.images": (not recipe.analysis.track, "it needs analysis.track=true"),
    }
    if not train.epochs:
        rules |= dict.fromkeys(OF_EPOCHS, (True, "with train.epochs=0, only the head is fitted"))
    values = recipe.flat()
    return {
        key: f"{key}={values[key]} has no effect: {reason}"
        for key, (is_idle, reason) in rules.items()
        if is_idle and values.get(key, USUAL[key]) != USUAL[key]
    }


def check_given(trials: Iterable[tuple[Recipe, Iterable[str]]], excused: Collection[str] = ()) -> None:
    """Refuse a key that has an effect in none of the recipes that were given it. Each recipe comes with those keys."""
    reasons: dict[str, list[str | None]] = {}
    for recipe, given in trials:
        idle = idle_keys(recipe)
        values = recipe.flat()
        for key in given:
            if key == "model.name" and key in idle:  # other models beside it do not make this one pretrained
                raise UsageError(idle[key])
            if key not in excused and values.get(key) != USUAL.get(key):
                reasons.setdefault(key, []).append(idle.get(key))
    for found in reasons.values():
        if all(found):
            raise UsageError(str(found[0]))
