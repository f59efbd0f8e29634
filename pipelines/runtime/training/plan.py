"""A recipe with everything resolved against its data and its model, checked before any worker starts."""

import copy
import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from couplformer import saved, user_code
from couplformer.analysis.capture import check_analysable
from couplformer.models import factory
from couplformer.models.backbone import timm_part
from couplformer.models.initialisation import WithoutRandomWeights
from couplformer.saved import ModelConfig
from couplformer.training.linear_head import last_layer
from couplformer.training.optimisation import total_steps
from couplformer.transfer import starting_weights
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.holdout import STRATIFIED, Fold
from data_prep.manifest import Manifest
from data_prep.order import steps_per_epoch
from data_prep.read_ahead import fitting_window
from pipelines.runtime.cluster.capacity import Capacity
from pipelines.runtime.cluster.placement import Placement, place
from pipelines.runtime.config.loading import changed
from pipelines.runtime.config.recipe import DEFAULTS, Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.models import absolute
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.checks import check_keys, check_metric
from pipelines.runtime.tasks.registry import task_named, tasks_for
from pipelines.runtime.tasks.specification import TaskSpec, check_chosen_on_val
from pipelines.runtime.training import init_model, model_input, open_keys, rehearsal
from pipelines.runtime.training.model_limits import check_model_size
from pipelines.runtime.training.teacher import check_teacher, noted_teacher, taught_manifest

log = logging.getLogger(__name__)

BRIEF_PARAMETERS = 1_000_000
BRIEF_PIXELS = 20_000 * 32 * 32
# Stands in for the data while a model is checked before the data is prepared.
ANY_DATA = Manifest(
    task="",
    classes=["one", "other"],
    splits={},
    skipped=0,
    holdout=False,
    mean=[0.0] * 3,
    std=[1.0] * 3,
    fingerprint="",
    plan="",
    index_sha256="",
    shards={},
    masks=True,
)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    task: TaskSpec
    run: Location
    data: Location
    fingerprint: str
    scored_split: str | None
    config: ModelConfig
    parameters: int
    steps: int
    code: user_code.Code = field(repr=False)

    def check_its_folder(self) -> None:
        """Refuse a folder that holds a run of another recipe, other data or other code."""
        run = RunFolder(self.run)
        run.check_matches(self.recipe, self.fingerprint)
        run.check_code(user_code.digests(self.code))

    def scored_batch_size(self, workers: int) -> int:
        train = self.recipe.train
        return train.micro_batch_limit or -(-train.batch_size // workers)

    def starting_weights(self) -> dict[str, torch.Tensor]:
        with WithoutRandomWeights():
            target = saved.build(self.config)
        return starting_weights(init_model.source_model(self.recipe), target, self.config)


def check_model(recipe: Recipe) -> None:
    """Refuse a model that cannot be built or trained, before any time goes into its data."""
    check_keys(recipe)
    recipe = init_model.inherited(recipe)
    with user_code.using(user_code.collect(recipe.code_references)):
        _check_model(recipe, task_named(recipe.task))


def _check_model(recipe: Recipe, task: TaskSpec) -> None:
    if recipe.train.keep_best:
        check_metric(recipe.train.keep_best, recipe)
    check_model_size(recipe.model.name, recipe.model.arguments)
    config = _model_config(recipe, task, model_input.as_the_recipe_expects(ANY_DATA, recipe, task))
    model = saved.build(config)
    if recipe.analysis.track:
        check_analysable(model)
    rehearsal.check_step(recipe, task, config, model)
    if recipe.model.init and not init_model.noted_origin(recipe):
        init_model.check_start(recipe, model, config)
    if recipe.distill.teacher and not noted_teacher(recipe):
        check_teacher(recipe, config, model)


def place_run(recipe: Recipe, capacity: Capacity) -> Placement:
    return place(recipe.ray, recipe.train.batch_size, capacity, task_named(recipe.task).least_images_per_gpu)


def is_brief(plan: Plan, data: PreparedSet) -> bool:
    """Tell whether one worker would finish the run in about the time that Ray takes to start."""
    train = plan.recipe.train
    scorings = math.ceil(plan.steps / _epoch_steps(plan.recipe, len(data.split("train"))) / train.eval_every)
    images = plan.steps * train.batch_size + (scorings * len(data.split(plan.scored_split)) if plan.scored_split else 0)
    is_small = plan.parameters <= BRIEF_PARAMETERS and not plan.recipe.distill.teacher
    return is_small and images * math.prod(plan.config.preprocessing.size) <= BRIEF_PIXELS


def outline(recipe: Recipe, manifest: Manifest) -> tuple[ModelConfig, int]:
    """Work out the model and its number of parameters. The data need not be prepared."""
    recipe = _for_data(recipe, manifest)
    task = task_named(recipe.task)
    if recipe.distill.teacher:
        manifest = taught_manifest(recipe, manifest)
    _check_kind_of_data(recipe, manifest)
    with user_code.using(user_code.collect(recipe.code_references)):
        config = _model_config(recipe, task, manifest)
        rehearsal.check_loss(recipe, task, config)
    if recipe.train.keep_best:
        check_metric(recipe.train.keep_best, recipe, config)
    with WithoutRandomWeights():
        model = saved.build(config)
    arguments = factory.resolved_arguments(timm_part(model), config.name, config.arguments)
    return replace(config, arguments=arguments), sum(parameter.numel() for parameter in model.parameters())


def count_steps(recipe: Recipe, training_images: int) -> int:
    return total_steps(recipe.train, _epoch_steps(recipe, training_images)) if recipe.train.epochs else 0


def _epoch_steps(recipe: Recipe, training_images: int) -> int:
    return steps_per_epoch(training_images * (recipe.data.repeats or 1), recipe.train.batch_size)


def scored_view(recipe: Recipe, data: PreparedSet) -> PreparedSet:
    """Return the data with the `val` that the run is scored on. A head alone is cross-validated if there is none."""
    return data if recipe.train.epochs else data.cross_validated()


def make_plan(recipe: Recipe, storage: Location, data: PreparedSet, carried: Collection[str] = ()) -> Plan:
    """`carried` are the keys that `--more` took from an earlier run. They give way where the data needs it."""
    manifest = data.manifest
    is_head_asked = bool(recipe.train.fit_head)
    recipe = open_keys.filled_in(_for_data(open_keys.reopened(recipe, data, carried), manifest), storage, data)
    scored = scored_view(recipe, data)
    recipe = _without_blind_choices(recipe, storage, scored)
    task = task_named(recipe.task)
    config, parameters = outline(recipe, manifest)
    recipe = _without_idle_fits(recipe, config, data, is_head_asked, carried)
    if recipe.train.keep_best:
        check_chosen_on_val("train.keep_best", scored)
    as_trained = copy.copy(scored)
    as_trained.manifest = replace(manifest, classes=config.classes)  # without labels, they are a teacher's
    task.check_data(recipe, as_trained)
    if recipe.data.draw and data.draw not in (None, recipe.data.draw):
        raise UsageError(
            f"the val of {data.folder} has the {data.draw} draw; to draw it again, also set data.holdout=0.1"
        )
    config = replace(config, data_fingerprint=manifest.fingerprint, data_draw=data.draw)
    if isinstance(data.holdout, Fold):
        config = replace(config, data_fold=list(data.holdout))
    else:
        config = replace(config, data_holdout=data.holdout or 0.0)
    samples = data.split("train")
    if recipe.data.shuffle_window is None and not all(shard.location.is_local for shard in samples.shards):
        recipe = changed(recipe, {"data.shuffle_window": _window(recipe, storage, samples)})
    return Plan(
        recipe=_resolved(recipe, task, config, storage, data),
        task=task,
        run=storage / str(recipe.name),
        data=data.folder,
        fingerprint=manifest.fingerprint,
        scored_split=scored.scored_split,
        config=config,
        parameters=parameters,
        steps=count_steps(recipe, len(samples)),
        code=user_code.collect(recipe.code_references),
    )


def _without_blind_choices(recipe: Recipe, storage: Location, data: PreparedSet) -> Recipe:
    """Drop what a recipe would decide on a `val` that was given up, is a fold, or is too small to stop by."""
    train = recipe.train
    changes: dict[str, Any] = {}
    has_no_val = recipe.data.holdout == 0 and "val" not in data.counts
    # A fold is there to be scored, and a choice made on it would raise its score.
    if (has_no_val or recipe.data.folds) and (train.keep_best or train.threshold is True):
        if has_no_val:
            log.warning(
                "With data.holdout=0 there is no val to choose an epoch or a threshold on; the last model is kept"
            )
        changes = {"train.keep_best": None, "train.best_mode": "auto", "train.patience": None}
        if train.threshold is True:
            changes["train.threshold"] = DEFAULTS["train.threshold"]
    elif train.patience and train.epochs and (reason := data.too_few_to_stop_by()):
        run = RunFolder(storage / str(recipe.name))
        if not run.exists():
            log.warning("%s, so train.patience is off and every epoch is trained", reason)
        if not (run.exists() and run.recipe().train.patience):  # a run goes on as it began
            changes = {"train.patience": None}
    return changed(recipe, changes) if changes else recipe


def _without_idle_fits(
    recipe: Recipe, config: ModelConfig, data: PreparedSet, is_head_asked: bool, carried: Collection[str]
) -> Recipe:
    """Refuse a fit of the head that the user asked for and that cannot take place. Drop any other such fit."""
    if recipe.train.fit_head and recipe.train.epochs and not _has_linear_head(recipe, config):
        if is_head_asked:
            raise UsageError(f"train.fit_head needs a last layer that is linear with a bias, unlike {config.name}'s")
        recipe = changed(recipe, {"train.fit_head": None})
    if not recipe.train.refit_head or (recipe.train.fit_head and recipe.train.keep_best and data.draw):
        return recipe
    if "train.refit_head" in carried:
        return changed(recipe, {"train.refit_head": False})
    needed = "train.keep_best and train.fit_head=true" if data.draw else "a val that is held out of train"
    raise UsageError(f"train.refit_head=true has no effect: it needs {needed}")


def _has_linear_head(recipe: Recipe, config: ModelConfig) -> bool:
    shape = config.preprocessing.channels, *config.preprocessing.size
    with user_code.using(user_code.collect(recipe.code_references)):
        return last_layer(saved.build(config), shape) is not None


def _window(recipe: Recipe, storage: Location, samples: Samples) -> int | None:
    """Fit the shuffle to the cache. The window decides the order, so a run keeps the one that it began with."""
    run = RunFolder(storage / str(recipe.name))
    if run.exists():
        return run.recipe().data.shuffle_window
    if window := fitting_window(samples, recipe.data.cache_bytes):
        log.info("The data is larger than the cache, so it is shuffled with data.shuffle_window=%d", window)
    return window


def _for_data(recipe: Recipe, manifest: Manifest) -> Recipe:
    """Fill in what depends on the data: the task, if the recipe also serves the data's, and what `model.init` gives."""
    if manifest.task in [task.name for task in tasks_for(recipe.task)[1:]]:
        recipe = changed(recipe, {"task": manifest.task})
        check_keys(recipe)
    return init_model.inherited(recipe, manifest)


def _resolved(recipe: Recipe, task: TaskSpec, config: ModelConfig, storage: Location, data: PreparedSet) -> Recipe:
    """Write into the recipe what it left to the model and the data."""
    tree: dict[str, Any] = recipe.model_dump()
    tree["storage"] = storage.uri
    tree["model"] = {"name": config.name, "init": recipe.model.init, **config.arguments}
    if recipe.distill.teacher:
        tree["distill"]["teacher"] = absolute(recipe.distill.teacher)
    # These two follow from the data, also when this recipe is reused.
    tree["model"].pop("num_classes", None)
    if "img_size" not in recipe.model.arguments:
        tree["model"].pop("img_size", None)

    preprocessing = config.preprocessing
    tree["data"].update(image_size=preprocessing.size, mean=preprocessing.mean, std=preprocessing.std)
    tree["data"]["holdout"] = None if config.data_fold else data.holdout
    # The stratified draw goes unnamed, so that such a run compares equal with one of version 0.1.0.
    tree["data"]["draw"] = None if config.data_draw == STRATIFIED else config.data_draw
    if task.takes("data.fit"):
        tree["data"].update(crop_pct=preprocessing.crop_pct, fit=preprocessing.fit)
    return Recipe(**tree)


def _check_kind_of_data(recipe: Recipe, manifest: Manifest) -> None:
    if manifest.task != recipe.task:
        raise UsageError(
            f"{recipe.data.path} is data for {manifest.task}, and this recipe is for {recipe.task}; "
            f"try {task_named(manifest.task).recipes}"
        )
    if manifest.depth and recipe.data.decode == "device":
        raise UsageError(f"data.decode=device takes 8-bit RGB images, and {recipe.data.path} is at full depth")
    classes = len(manifest.classes)
    if recipe.model.arguments.get("num_classes", classes) != classes:
        raise UsageError(f"the data has {classes} classes; remove model.num_classes")


def _model_config(recipe: Recipe, task: TaskSpec, manifest: Manifest) -> ModelConfig:
    preprocessing = model_input.preprocessing_for(recipe, task, manifest)
    if manifest.depth:
        recipe = changed(recipe, {"model.in_chans": preprocessing.channels})
    config = task.model_config(recipe, preprocessing, manifest)
    return replace(config, code=user_code.collect(config.code_names))
