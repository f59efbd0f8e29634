"""Refusing recipe keys and metrics that a run's task does not have."""

from timm.data import rand_augment_transform

from couplformer.errors import nearest
from couplformer.saved import LOADER_ARGUMENTS, ModelConfig
from pipelines.runtime.config import metrics
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.registry import task_named, tasks_for

LOCALITY = [metric.name for metric in metrics.LOCALITY]


def check_keys(recipe: Recipe) -> None:
    """Refuse what the schema cannot, since it knows neither timm nor the tasks."""
    task = task_named(recipe.task)
    for key, value in flatten(recipe.model_dump(exclude_defaults=True)).items():
        is_turned_off = key.startswith("augment.") and not value  # allowed in any recipe
        if not task.takes(key) and not is_turned_off:
            raise UsageError(f"{key} does not apply to task={task.name}")
    if refused := (LOADER_ARGUMENTS | {"features_only"}) & set(recipe.model.arguments):
        raise UsageError(f"a recipe cannot set model.{min(refused)}; model.init starts from trained weights")
    if isinstance(policy := recipe.augment.rand_augment, str):
        try:
            rand_augment_transform(policy, {})
        except (AssertionError, ValueError, KeyError):
            raise UsageError(
                f"augment.rand_augment={policy!r}: should be true, false or one of timm's strings, such as rand-m9-inc1"
            ) from None


def check_metric(name: str, recipe: Recipe, config: ModelConfig | None = None) -> None:
    """Refuse a metric that the run will not report. Without `config`, the score of any class passes,
    as does that of any task which the data may turn out to be for.
    """
    task = task_named(recipe.task)
    possible = tasks_for(recipe.task)
    if config is None and any(name.startswith(one.by_class) or name in one.score_names(None) for one in possible):
        return
    known = task.score_names(config)
    if recipe.analysis.track:
        known = [*known, *LOCALITY]
    if name in known:
        return
    if name in LOCALITY:
        hint = " It needs analysis.track=true."
    elif reason := task.why_not_scored(name, config):
        hint = f" {reason}"
    else:
        hint = nearest(name, known)
    raise UsageError(f"there is no metric {name!r}.{hint} There are {', '.join(known)}.")
