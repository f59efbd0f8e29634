"""A sweep's trials: conditions x grid x samples x seeds x folds, each a checked recipe."""

import itertools
import json
import math
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from couplformer_settings.keys import CODE_KEYS
from pipelines.runtime.config.idle_keys import check_given
from pipelines.runtime.config.keys import as_text, flatten
from pipelines.runtime.config.loading import changed, check_attention_keys, merge, run_name, validate
from pipelines.runtime.config.overrides import nest
from pipelines.runtime.config.recipe import Recipe, is_operational
from pipelines.runtime.errors import UsageError, is_users_mistake
from pipelines.runtime.tasks.checks import check_keys, check_metric
from pipelines.runtime.training.plan import check_model
from pipelines.sweeping.definition import MAX_TRIALS, Distribution, Sweep

PROBLEMS_SHOWN = 10
SHARED_KEYS = (
    "name",
    "storage",
    "seed",
    "data.folds",
    "data.fold",
    "ray.address",
    "mlflow.uri",
    "mlflow.experiment",
    "mlflow.register",
)
# What these keys name is found, checked and sent to the cluster before the first trial starts.
NOT_FOR_OPTUNA = ("task", "data.path", "model.init", "distill.teacher", "ray.")

Sample = dict[str, Any]  # a value for each key of the sweep's `sample`


@dataclass(frozen=True)
class Trial:
    name: str
    axes: dict[str, Any]  # `condition`, and the value on each grid and sampled axis
    recipe: Recipe

    @property
    def repeat(self) -> dict[str, int]:
        """What tells it from the other trials of its setting, with which it is averaged."""
        return {"seed": self.recipe.seed} | ({"fold": self.recipe.data.fold} if self.recipe.data.fold else {})

    @property
    def condition(self) -> str:
        """Its condition's name. In a sweep without conditions, its values on the axes."""
        short = short_keys(self.axes)
        values = ", ".join(f"{short[key]}={as_text(value)}" for key, value in self.axes.items())
        return self.axes.get("condition", values)


def list_trials(sweep: Sweep, check_models: bool = True) -> list[Trial]:
    """List the trials, and refuse the whole sweep if any of them is invalid. Optuna's are added later."""
    _check_axes(sweep)
    if sweep.search == "optuna":
        _check_search(sweep)
    unchecked = _combinations(sweep)
    trials = []
    checked_models = set()

    def add(name: str) -> None:
        axes, tree = unchecked[name]
        recipe = validate(tree)
        check_keys(recipe)
        check_attention_keys(recipe, axes | sweep.conditions.get(axes.get("condition", ""), {}))
        for metric in sweep.metrics:
            check_metric(metric, recipe)
        if check_models and _model_key(recipe) not in checked_models:
            check_model(recipe)
            checked_models.add(_model_key(recipe))
        trials.append(Trial(name, axes, recipe))

    for_each_trial(unchecked, add)
    for key in sweep.report.effects:
        if not effect_pairs(trials, key):
            raise UsageError(f"report.effects: no two trials differ in {key} and in nothing else")
    return trials


def check_effects(sweep: Sweep, trials: list[Trial], excused: Collection[str] = ()) -> None:
    """Refuse a recipe key that the sweep sets, and that changes nothing in any trial."""
    common = [*sweep.set, "model.name"]  # a pretrained tag there is a mistake wherever it was written
    given = ([*common, *trial.axes, *sweep.conditions.get(trial.axes.get("condition", ""), {})] for trial in trials)
    check_given(zip((trial.recipe for trial in trials), given, strict=True), excused)


def effect_pairs(trials: list[Trial], key: str) -> list[tuple[Trial, Trial]]:
    """Pair the trials that differ in `key` alone. A pair's first has the key off, or else at its first value."""
    alike: dict[str, dict[str, Trial]] = {}
    is_on: dict[str, bool] = {}
    for trial in trials:
        settings = {name: value for name, value in trial.recipe.flat().items() if not is_operational(name)}
        own = {name: settings.pop(name) for name in list(settings) if name == key or name.startswith(f"{key}.")}
        value = json.dumps(own, sort_keys=True)
        is_on[value] = bool(own.get(key))
        alike.setdefault(json.dumps(settings, sort_keys=True), {})[value] = trial
    first = min(is_on, key=is_on.__getitem__)
    return [
        (group[first], trial)
        for group in alike.values()
        if first in group
        for value, trial in group.items()
        if value != first
    ]


def _check_axes(sweep: Sweep) -> None:
    varied = [*sweep.grid, *sweep.sample, *(key for changes in sweep.conditions.values() for key in flatten(changes))]
    if shared := [key for key in varied if key in SHARED_KEYS]:
        hint = {"seed": "; use `seeds`", "data.fold": "; use `folds`"}.get(shared[0], "")
        raise UsageError(f"{shared[0]} cannot vary between trials{hint}")
    if sweep.asha and sweep.folds:
        raise UsageError("ASHA would stop the hard folds and average the easy ones; set asha=null to cross-validate")
    if "seed" in sweep.set:
        raise UsageError(f"a sweep's trials take their seed from `seeds`; write seeds: [{sweep.set['seed']}]")
    if twice := [key for key in (*sweep.grid, *sweep.sample) if varied.count(key) > 1 or key in sweep.set]:
        raise UsageError(f"{twice[0]} is an axis, and is also given in `set`, a condition or another axis")


def _check_search(sweep: Sweep) -> None:
    if not sweep.sample:
        raise UsageError("search=optuna needs `sample`, with the keys to search")
    if sweep.samples <= sweep.random_samples:
        raise UsageError(
            f"Optuna would propose nothing: samples={sweep.samples} includes random_samples={sweep.random_samples}"
        )
    if fixed := [key for key in sweep.sample if key.startswith(NOT_FOR_OPTUNA) or key in CODE_KEYS]:
        raise UsageError(f"Optuna cannot search {fixed[0]}; vary it in `grid` or in `conditions`")


def trial_count(sweep: Sweep) -> int:
    """Count the trials that the sweep has in the end, if no sample repeats another."""
    samples = sweep.samples if sweep.sample else 1
    repeats = len(sweep.seeds) * (sweep.folds or 1)
    return samples * repeats * max(1, len(sweep.conditions)) * math.prod(map(len, sweep.grid.values()))


def random_samples(sweep: Sweep) -> list[Sample]:
    """Draw the samples that are known from the start. A sweep without `sample` has one, which is empty."""
    count = sweep.random_samples if sweep.search == "optuna" else sweep.samples
    numbers = range(count if sweep.sample else 1)
    return [{key: _draw(key, distribution, number) for key, distribution in sweep.sample.items()} for number in numbers]


def trials_of_sample(sweep: Sweep, listed: list[Trial], sample: Sample) -> list[Trial]:
    """Make a sample's trials, one for each condition, grid point and seed, from those of the first listed sample."""
    trials = []
    for like in listed:
        if all(like.axes[key] == listed[0].axes[key] for key in sweep.sample):
            axes = like.axes | sample
            values = {key: axes[key] for key in (*sweep.grid, *sweep.sample)}
            name = _name(axes.get("condition", ""), values, like.recipe.seed, sweep.folds and like.recipe.data.fold)
            trials.append(Trial(name, axes, changed(like.recipe, sample | {"name": name})))
    return trials


def _combinations(sweep: Sweep) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """Map each trial's name to its axes and its recipe's keys.

    The seed changes most slowly, so that a sweep that has only partly run covers every cell.
    """
    conditions = sweep.conditions or {"": {}}
    if (count := trial_count(sweep)) > MAX_TRIALS:
        raise UsageError(f"this sweep has {count:,} trials; the limit is {MAX_TRIALS:,}")

    combinations = {}
    folds = range(1, sweep.folds + 1) if sweep.folds else [None]
    factors: list[Any] = [sweep.seeds, folds, conditions, random_samples(sweep), *sweep.grid.values()]
    for seed, fold, condition, sample, *point in itertools.product(*factors):
        values = dict(zip(sweep.grid, point, strict=True)) | sample
        name = _name(condition, values, seed, fold)
        if name in combinations and not sweep.sample:  # random draws may repeat; then they are run once
            raise UsageError(f"two trials would both be {name}; an axis or `seeds` repeats a value")
        axes = {"condition": condition} | values if condition else values
        own = {"seed": seed, "name": name} | ({"data.folds": sweep.folds, "data.fold": fold} if fold else {})
        tree = merge(sweep.recipe, nest(sweep.set, conditions[condition], values, own))
        combinations[name] = (axes, tree)
    return combinations


def _model_key(recipe: Recipe) -> str:
    """Join what `check_model` depends on, so that trials with the same model build it only once."""
    train = recipe.train
    facts: list[object] = [recipe.data.image_size, recipe.task, recipe.analysis.track, recipe.distill]
    facts += [train.keep_best, train.image_scales, train.grad_checkpointing, train.micro_batch_limit == 1]
    return json.dumps([recipe.model.model_dump(), recipe.code_references, *facts], default=str)


def for_each_trial(names: Iterable[str], check: Callable[[str], None]) -> None:
    """Run `check` on all of them, then refuse with each distinct cause once."""
    problems: dict[str, list[str]] = {}
    for name in names:
        try:
            check(name)
        except Exception as error:
            if not is_users_mistake(error):
                raise
            problems.setdefault(str(error), []).append(name)
    lines = []
    for cause, (first, *others) in problems.items():
        lines.append(f"{cause} (in {first} and {len(others)} more)" if others else f"{cause} (in {first})")
    if lines:
        raise UsageError("no trial was started:\n" + "\n".join(lines[:PROBLEMS_SHOWN]))


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """Shorten each key to its last part, unless two would then be alike."""
    short = {key: key.rsplit(".", 1)[-1] for key in keys}
    return short if len(set(short.values())) == len(short) else {key: key for key in short}


def _name(condition: str, values: dict[str, Any], seed: int, fold: int | None) -> str:
    short = short_keys(values)
    varied = {short[key]: value for key, value in values.items()}
    if condition:
        varied = {"": condition} | varied  # it sorts first, and has no key to show
    repeat = f"fold={fold}-seed={seed}" if fold else f"seed={seed}"
    if not varied:
        return repeat
    return f"{run_name('', varied).lstrip('-=.')}-{repeat}"


def _draw(key: str, distribution: Distribution, sample: int) -> Any:
    """Draw a value from the key and the sample's number alone, so that a repeated command lists the same trials."""
    random = np.random.default_rng([zlib.crc32(key.encode()), sample])
    if distribution.choice:
        return distribution.choice[random.integers(len(distribution.choice))]
    if distribution.randint:
        return int(random.integers(*distribution.randint, endpoint=True))
    if distribution.loguniform:
        return rounded(math.exp(random.uniform(*np.log(distribution.loguniform))))
    return rounded(random.uniform(*distribution.bounds))


def rounded(value: float) -> float:
    """Shorten a drawn value, which becomes part of its trial's name."""
    return float(f"{value:.4g}")
