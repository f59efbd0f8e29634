"""Each task's specification, by name. A stored name is only ever looked up here, and never imported."""

from torch import nn

from couplformer.saved import config_of
from couplformer.tasks import registry
from data_prep import labels, sources
from pipelines.runtime.config.metrics import METRICS
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.classification import ClassificationSpec
from pipelines.runtime.tasks.detection import DetectionSpec
from pipelines.runtime.tasks.multilabel import MultiLabelSpec
from pipelines.runtime.tasks.segmentation import SegmentationSpec
from pipelines.runtime.tasks.specification import TaskSpec

TASKS: dict[str, TaskSpec] = {}


def register(*tasks: TaskSpec) -> None:
    """Make tasks known, with their codecs, metrics and layouts. A worker calls this for the tasks that it is sent."""
    for task in tasks:
        TASKS[task.name] = task
        registry.register(task.definition)
        labels.CODECS[task.name] = task.codec
        METRICS.update({metric.name: metric for metric in task.new_metrics})
        for name, layout in task.new_layouts.items():
            sources.add_layout(name, layout)


def task_named(name: str) -> TaskSpec:
    if name not in TASKS:
        raise UsageError(f"this version has no task {name!r}; it has {', '.join(TASKS)}")
    return TASKS[name]


def task_of(model: nn.Module) -> TaskSpec:
    """Find the task of a loaded model."""
    return task_named(config_of(model).task)


def tasks_for(name: str) -> list[TaskSpec]:
    """List the tasks that a recipe for this one can turn out to be for, once its data is known."""
    return [task_named(name), *(task for task in TASKS.values() if task.takes_recipes_of == name)]


register(ClassificationSpec(), MultiLabelSpec(), DetectionSpec(), SegmentationSpec())
