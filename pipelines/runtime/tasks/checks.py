"""The metrics that a run is scored by, and that can therefore choose between models."""

from collections.abc import Sequence

from couplformer.errors import nearest
from couplformer.tasks.scores import score_names
from pipelines.runtime.config import metrics
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError

AVERAGE_PRECISIONS = ("ap", "ap50", "ap75")
LOCALITY = [metric.name for metric in metrics.LOCALITY]


def check_metric(name: str, recipe: Recipe, classes: Sequence[str] | None = None, masks: bool = True) -> None:
    """Before the data is known, and so without `classes`, any class's name passes."""
    if recipe.task == "detection":
        known = [f"{kind}_{ap}" for kind in ("box", *["mask"] * masks) for ap in AVERAGE_PRECISIONS]
    elif classes is None and name.startswith(("precision/", "recall/")):
        return
    else:
        known = [*score_names(classes or ["CLASS"]), *(LOCALITY if recipe.analysis.track else ())]
    if name not in known:
        if name in LOCALITY:
            hint = " It needs analysis.track=true."
        else:
            hint = " This model has no masks." if name.startswith("mask_") and not masks else nearest(name, known)
        raise UsageError(f"there is no metric {name!r}.{hint} There are {', '.join(known)}.")
