"""The table of metrics: which way is better, what each is called, and how it is printed."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace


class Shown(enum.Flag):
    """Where a metric appears without being asked for."""

    NOWHERE = 0
    PROGRESS = enum.auto()  # the progress line of a run
    RUNS = enum.auto()  # the table that `runs` prints
    CURVES = enum.auto()  # the training curves of a workflow's report
    EVERYWHERE = PROGRESS | RUNS | CURVES


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    lower_is_better: bool = False
    digits: int = 3
    unit: str = ""
    shown: Shown = Shown.NOWHERE

    @property
    def title(self) -> str:
        """The label of a plot's axis, such as "top-1 (%)"."""
        return f"{self.label} ({self.unit})" if self.unit else self.label

    def title_on(self, split: str) -> str:
        """Name the split too, unless the metric is measured while training."""
        return self.title if self.label.startswith("training") else f"{self.title} on {split}"

    def number(self, value: float, spread: float | None = None, sign: str = "") -> str:
        """Format a value for a table, such as "97.25 ± 0.10"."""
        text = f"{value:{sign}.{self.digits}f}"
        return text if spread is None else f"{text} ± {spread:.{self.digits}f}"

    def bounds(self, interval: Sequence[float] | None, sign: str = "") -> str:
        """Format an interval to follow its value, such as " [95.10, 98.40]"."""
        return f" [{', '.join(self.number(end, sign=sign) for end in interval)}]" if interval else ""

    def phrase(self, value: float, interval: Sequence[float] | None = None) -> str:
        """Format a value for a sentence, such as "top-1 97.25%"."""
        return f"{self.label} {self.number(value)}{self.unit}{self.bounds(interval)}"

    def sentence(self, value: float, interval: Sequence[float] | None = None) -> str:
        """Format a value for the start of a sentence, such as "Top-1 97.25%"."""
        phrase = self.phrase(value, interval)
        return phrase if phrase[1].isupper() else phrase[0].upper() + phrase[1:]  # "mAP" keeps its spelling


# What `analysis.track` adds to the scores of any task
LOCALITY = (
    Metric("min_mad", "least MAD"),
    Metric("early_mad", "early layers' MAD"),
    Metric("min_entropy", "least entropy"),
    Metric("early_entropy", "early layers' entropy"),
    Metric("early_self_weight", "early layers' self weight"),
)
# In the order of a table's columns and a figure's panels
_BUILT_IN = (
    Metric("loss", "training loss", lower_is_better=True, shown=Shown.CURVES),
    Metric("eval_loss", "evaluation loss", lower_is_better=True),
    Metric("top1", "top-1", digits=2, unit="%", shown=Shown.EVERYWHERE),
    Metric("top5", "top-5", digits=2, unit="%"),
    Metric("map", "mAP", shown=Shown.EVERYWHERE),
    Metric("macro_f1", "macro-F1", shown=Shown.PROGRESS | Shown.RUNS),
    Metric("micro_f1", "micro-F1"),
    Metric("pr_auc", "PR-AUC"),
    Metric("recall", "recall"),
    Metric("precision", "precision"),
    Metric("false_positive_rate", "false positive rate", lower_is_better=True),
    Metric("miou", "mIoU", shown=Shown.EVERYWHERE),
    Metric("pixel_accuracy", "pixel accuracy", shown=Shown.RUNS),
    Metric("region_recall", "region recall"),
    Metric("regions_found", "regions found", digits=0),
    Metric("regions_missed", "regions missed", lower_is_better=True, digits=0),
    Metric("false_alarms", "false alarms", lower_is_better=True, digits=0),
    Metric("false_alarms_per_image", "false alarms an image", lower_is_better=True, digits=2),
    Metric("box_ap", "box AP", shown=Shown.EVERYWHERE),
    Metric("box_ap50", "box AP50"),
    Metric("box_ap75", "box AP75"),
    Metric("mask_ap", "mask AP", shown=Shown.RUNS | Shown.CURVES),
    Metric("mask_ap50", "mask AP50"),
    Metric("mask_ap75", "mask AP75"),
    *LOCALITY,
    Metric("images_per_second", "training images/s"),
)
METRICS = {metric.name: metric for metric in _BUILT_IN}
LAST = "last_"  # with train.keep_best, a result also has the last model's score under this prefix


def metric_named(name: str) -> Metric:
    """Look a metric up. A class's follows its kind, and one that is not in the table is better when it is higher."""
    if is_by_class(name) and (kind := METRICS.get(name.partition("/")[0])):
        return replace(kind, name=name, label=name, shown=Shown.NOWHERE)
    return METRICS.get(name) or METRICS.get(name.removeprefix(LAST)) or Metric(name, name)


def metrics_shown(where: Shown) -> list[Metric]:
    return [metric for metric in METRICS.values() if where in metric.shown]


def best_mode(name: str, asked: str = "auto") -> str:
    """Return `max` or `min`: what the user asked for, or else whichever is better for this metric."""
    if asked != "auto":
        return asked
    return "min" if metric_named(name).lower_is_better else "max"


def is_by_class(name: str) -> bool:
    """Tell whether a score belongs to one class, as `recall/cat` does."""
    return "/" in name
