"""The recipe keys of an operating point, and its curve and table in the review."""

import numpy as np

from couplformer.tasks.classification import scores
from couplformer.tasks.operating_point import Curve, Target, curve_figure
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console import tables
from pipelines.runtime.console.output import first_names
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.mistakes import write_figure
from pipelines.runtime.tasks.specification import check_chosen_on_val

FILES = ("thresholds.csv", "thresholds.png")
LISTED_RECALLS = (0.5, 0.8, 0.9, 0.95, 0.99, 1.0)
LISTED_PRECISIONS = (0.5, 0.8, 0.9, 0.95, 0.99)


def target_of(recipe: Recipe) -> Target | None:
    train = recipe.train
    return Target(train.target_recall, train.target_precision) if train.target_key else None


def check_for_classifier(recipe: Recipe, data: PreparedSet) -> None:
    train = recipe.train
    classes = data.manifest.classes
    if train.negative_class is None:
        if train.target_key:
            raise UsageError(
                f"{train.target_key} needs train.negative_class, the class that is not to be flagged: "
                f"one of {first_names(classes)}"
            )
        if isinstance(train.threshold, float) and len(classes) != 2:
            raise UsageError(
                f"train.threshold is for two classes, and the data has {len(classes)}; "
                "to flag any class but one, name that in train.negative_class"
            )
    elif train.negative_class not in classes:
        raise UsageError(f"train.negative_class={train.negative_class} is none of the classes: {first_names(classes)}")
    elif len(classes) > scores.RANKED_CLASSES:
        raise UsageError(f"train.negative_class is for up to {scores.RANKED_CLASSES} classes")
    if train.target_key or (train.threshold is True and (train.negative_class or len(classes) == 2)):
        check_chosen_on_val(train.target_key or "train.threshold", data)
    if not train.target_key or not recipe.distill.labels:
        return
    if (data.split("val").label == classes.index(str(train.negative_class))).all():
        raise UsageError(f"{train.target_key} cannot be met, since val has only images of {train.negative_class}")


def write_review(folder: Location, answers: scores.Answers, classes: list[str]) -> None:
    """Show what other thresholds would give. Of two classes, the rarer one is flagged unless the model says which."""
    negative = answers.negative
    if negative is None and len(classes) == 2:
        negative = int(np.bincount(answers.labels).argmax())
    truth = answers.labels != negative
    if negative is None or truth.all() or not truth.any():
        for name in FILES:
            (folder / name).remove()
        return
    curve = Curve.of(truth, answers.margins(negative))
    targets = {f"recall {share:g}": Target(recall=share) for share in LISTED_RECALLS}
    targets |= {f"precision {share:g}": Target(precision=share) for share in LISTED_PRECISIONS}
    rows = []
    for name, target in targets.items():
        place = curve.place_of(target)
        row = {"negative_class": classes[negative], "target": name, "threshold": float(curve.thresholds[place])}
        rows.append(row | {measure: float(getattr(curve, measure)[place]) for measure in scores.OF_FLAGGING})
    (folder / "thresholds.csv").write(tables.as_csv(rows).encode())

    in_use = scores.flagging(answers, negative, np.ones(len(truth)))
    title = f"Flagging any class but {classes[negative]} ({truth.sum()} of {len(truth)} images)"
    write_figure(folder / "thresholds.png", classes, lambda: curve_figure(curve, in_use, title))
