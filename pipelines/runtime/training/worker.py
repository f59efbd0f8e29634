"""What each worker runs. It needs no Ray: with a process group it is one rank of DDP, and without one it is alone."""

import contextlib
import os
import statistics
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch

from couplformer import user_code
from couplformer.analysis.capture import summary
from couplformer.errors import NotFiniteError
from couplformer.hardware import describe_hardware, keep_freed_memory, why_unsupported
from couplformer.prediction.predictor import Predictor
from couplformer.saved import attach_config, build, plain_tensors
from couplformer.training.checkpoint import model_weights
from couplformer.training.draws import seed_global_generators
from couplformer.training.loop import BatchSource, Probe, Trainer
from couplformer.training.meter import DivergedError
from couplformer.training.world import World
from couplformer_settings.training import TrainSettings
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.loader import EvaluationBatches
from data_prep.manifest import MANIFEST
from data_prep.reader import ShardReader
from pipelines.runtime.cluster.shared_paths import not_shared
from pipelines.runtime.config.metrics import LAST, best_mode
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.seen_images import CHOSEN, COUNTS, overlap
from pipelines.runtime.scoring.evaluation import are_finite, score_split
from pipelines.runtime.scoring.locality import locality_on
from pipelines.runtime.storage.model_folders import write_model
from pipelines.runtime.storage.run_folder import RECORD, RunFolder
from pipelines.runtime.tasks import review
from pipelines.runtime.tasks.specification import Training
from pipelines.runtime.training import ancestry, auto_micro_batch, head_fitting
from pipelines.runtime.training.feeding import feed
from pipelines.runtime.training.plan import Plan
from pipelines.runtime.training.reporter import RunReporter
from pipelines.runtime.training.step_faults import naming_faults
from pipelines.runtime.training.teacher import with_teacher


def train_worker(plan: Plan, start_step: int, device: torch.device | str, cpus: int) -> dict[str, Any]:
    """Train from the checkpoint at `start_step` (0 for none), save the model, and return its scores."""
    with user_code.using(plan.code):
        return _train(plan, start_step, device, cpus)


def _train(plan: Plan, start_step: int, device: torch.device | str, cpus: int) -> dict[str, Any]:
    recipe = plan.recipe
    run = RunFolder(plan.run)
    world = World.current(device)
    _check_visible(plan.run / RECORD, "storage")
    _check_visible(plan.data / MANIFEST, "data.path")
    if world.device.type == "cuda" and (reason := why_unsupported(world.device)):
        raise UsageError(f"on {os.uname().nodename}, {reason}. Install a build that has them, or set ray.gpu=false.")
    keep_freed_memory()
    data = ancestry.unseen(run, PreparedSet(plan.data, recipe.data.held_out, plan.config.holdout_draw))

    torch.manual_seed(recipe.seed)
    if plan.code:
        seed_global_generators(recipe.seed)
    model = build(plan.config)
    # No checkpoint has frozen weights, or the fitted head, which a continued run fits again.
    if recipe.model.init and (recipe.train.freeze_backbone or recipe.train.fit_head or not start_step):
        model.load_state_dict(safetensors.torch.load(run.starting_weights.read()), strict=False)
    # Before the optimiser is made, since an earlier release's model may have fewer layers.
    if start_step and not recipe.train.fit_head:
        model.load_state_dict(model_weights(run.checkpoints.read(start_step)), strict=False)
    parts = plan.task.training(recipe, plan.config, model, data.split("train", recipe.data.repeats))
    cache = recipe.data.cache_bytes
    if world.rank == 0 and not (run.review / review.AUGMENTED).is_file():
        # A student may have its teacher's classes, and not the data's.
        labelled = replace(plan.config, classes=data.manifest.classes) if recipe.distill.teacher else plan.config
        transform = parts.transform if plan.steps else parts.evaluation_transform
        review.write_augmented(run.review, plan.task, labelled, data.split("train"), transform, cache)
    if not plan.steps:
        return head_fitting.train_only_head(plan, model, data, world, cpus)
    with_head = None
    if recipe.train.fit_head and head_fitting.fit_head(plan, parts, data, world, cpus):
        with_head = plain_tensors(model.state_dict())
    probe = _locality_probe(plan, data) if recipe.analysis.track else None
    task = with_teacher(parts.task, recipe, run) if recipe.distill.teacher else parts.task
    trainer = Trainer(
        task,
        _with_best_mode(recipe.train),
        world,
        recipe.seed,
        probe,
        plan.config.preprocessing.size,
        bool(plan.config.code_names),
    )
    if world.rank == 0:
        backend = {"backend": trainer.backend.name, "backend_reason": trainer.backend.reason}
        (plan.run / "hardware.json").write_json(describe_hardware(world.device) | {"workers": world.size} | backend)
    if start_step:
        trainer.restore(run.checkpoints.read(start_step))
    if recipe.train.micro_batch_size == "auto":
        with naming_faults(run, trainer):
            plan = auto_micro_batch.settle(plan, trainer, _batches(plan, parts, data, world, cpus)[0])
    batches, scored = _batches(plan, parts, data, world, cpus)
    reporter = RunReporter(run, start_step, recipe.train.keep_checkpoints)
    with naming_faults(run, trainer), reporter.polling() if world.rank == 0 else contextlib.nullcontext():
        scores = trainer.fit(batches, scored, reporter)

    outcome: dict[str, Any] = {"steps": trainer.step}
    if world.rank == 0:
        plan = replace(plan, config=ancestry.with_images(plan.config, run, data, is_head_only=False))
        if plan.scored_split:
            outcome |= overlap(data, plan.scored_split, plan.config.trained_on)
    if metric := recipe.train.keep_best:
        if not recipe.train.freeze_backbone:  # it would be a second copy of the backbone
            _write_model(run.last_model, trainer, plan, scores)
        outcome |= {"best_step": trainer.best.step, LAST + metric: scores.get(metric)}
        outcome["out_of_patience"] = trainer.is_out_of_patience and trainer.step < plan.steps
        if trainer.best.weights and trainer.best.step != trainer.step:
            model.load_state_dict(trainer.best.weights)
            scores = trainer.evaluate(scored)
        if with_head:
            is_kept, scores = head_fitting.keep_unless_beaten(plan, with_head, trainer, scored, data)
            if is_kept and recipe.train.refit_head:
                ended = {key: value for key, value in outcome.items() if key not in COUNTS} | {"best_step": 0}
                return head_fitting.train_on_all(plan, model, world, cpus) | ended
            if is_kept:
                outcome["best_step"] = 0
                plan = replace(plan, config=ancestry.with_images(plan.config, run, data, is_head_only=True))
    if world.rank == 0 and not (are_finite(scores, plan.task) if scored is not None else _answers(model, plan, data)):
        raise DivergedError("the model's outputs", trainer.step)
    _write_model(run.model, trainer, plan, scores)
    if scored is not None:
        plan.task.write_review(run.review, parts.task, plan.config, scored.reader.samples, cache)
    if plan.scored_split and world.rank == 0:
        outcome |= plan.task.certainty(parts.task, data.manifest, data.groups(plan.scored_split))
    has_chosen = bool(recipe.train.keep_best or plan.task.chooses_threshold(recipe, plan.config))
    if has_chosen and _can_score_test(plan, data, trainer):
        attach_config(model, plan.task.trained_config(plan.config, scores, trainer.task))
        size = plan.scored_batch_size(world.size)
        outcome["test"], _ = score_split(model, data, "test", size, world.device, cpus, recipe.data)
    elif has_chosen and plan.scored_split:
        outcome[CHOSEN] = True
    return scores | outcome


def _can_score_test(plan: Plan, data: PreparedSet, trainer: Trainer) -> bool:
    has_finished = trainer.step == plan.steps or trainer.is_out_of_patience
    return bool(has_finished and plan.recipe.distill.labels and "test" in data.counts)


def _answers(model: torch.nn.Module, plan: Plan, data: PreparedSet) -> bool:
    """Try a model that nothing has scored on one image. Finite weights can still give outputs that are not."""
    predictor = Predictor(attach_config(model, plan.config))
    picture = next(ShardReader(data.split("train"), plan.recipe.data.cache_bytes).pictures([0]))
    try:
        predictor.answers([predictor.prepare(picture)])
    except NotFiniteError:
        return False
    return True


def _with_best_mode(settings: TrainSettings) -> TrainSettings:
    if settings.keep_best is None:
        return settings
    return settings.model_copy(update={"best_mode": best_mode(settings.keep_best, settings.best_mode)})


def _write_model(folder: Location, trainer: Trainer, plan: Plan, scores: dict[str, float]) -> None:
    if trainer.world.rank == 0:
        write_model(folder, trainer.model, plan.task.trained_config(plan.config, scores, trainer.task))


def _locality_probe(plan: Plan, data: PreparedSet) -> Probe:
    samples = data.split(plan.scored_split or "train")
    recipe = plan.recipe

    def probe(model: torch.nn.Module) -> dict[str, float]:
        batch_size = min(16, recipe.train.micro_batch_limit or 16)
        rows = locality_on(
            model, plan.config.preprocessing, samples, recipe.analysis.images, batch_size, recipe.data.cache_bytes
        )
        by_layer = {
            f"{name}/layer_{layer:02d}": statistics.mean(row[name] for row in rows if row["layer"] == layer)
            for name in ("mad", "entropy")
            for layer in range(1, rows[-1]["layer"] + 1)
        }
        return summary(rows) | by_layer

    return probe


def _batches(
    plan: Plan, parts: Training, data: PreparedSet, world: World, cpus: int
) -> tuple[BatchSource, EvaluationBatches | None]:
    recipe = plan.recipe
    samples = data.split("train", recipe.data.repeats)
    training, options = feed(recipe, plan.config.preprocessing, parts, samples, world, cpus)
    if plan.scored_split is None:
        return training, None
    size = plan.scored_batch_size(world.size)
    if world.device.type != "cuda":  # a short pass would mostly wait for its loader process to start
        options = replace(options, processes=recipe.data.loader_workers or 0)
    return training, EvaluationBatches(data.split(plan.scored_split), parts.evaluation_transform, size, options)


def _check_visible(file: Location, key: str) -> None:
    """Refuse a file that this node cannot see. The driver has asked the nodes, but this one may have joined since."""
    if not file.is_file():
        raise not_shared(os.uname().nodename, file.parent, key)
