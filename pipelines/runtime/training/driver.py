"""One training run from its recipe to its result: check, prepare, train, track."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch

from couplformer import user_code
from couplformer.saved import WEIGHTS, config_of, plain_tensors
from data_prep.errors import DataError
from pipelines.runtime.cluster import connection, shared_paths
from pipelines.runtime.cluster.capacity import capacity_at
from pipelines.runtime.cluster.lone_worker import LoneWorker
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.cluster.ray_train import on_workers
from pipelines.runtime.cluster.retries import Retries
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console.progress import progress
from pipelines.runtime.inputs.models import with_pinned_models
from pipelines.runtime.locations import storage_location
from pipelines.runtime.storage import journal, lease
from pipelines.runtime.storage.run_folder import RunFolder, save_now
from pipelines.runtime.tracking.client import check_reachable, store_of
from pipelines.runtime.tracking.code_version import project_commit
from pipelines.runtime.tracking.model_registry import register_run
from pipelines.runtime.training import ancestry, init_model, run_data
from pipelines.runtime.training.plan import Plan, check_model, is_brief, make_plan, place_run
from pipelines.runtime.training.teacher import copy_teacher
from pipelines.runtime.training.training_progress import TrainingProgress
from pipelines.runtime.training.worker import train_worker
from pipelines.runtime.training.worker_setup import for_worker

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0

Launcher = Callable[[Plan, int], dict[str, Any]]
"""Runs `train_worker` on every rank, from the given step, and returns the first rank's scores."""
Watcher = Callable[[journal.Entry], None]
"""Sees each report as it arrives."""


def run_training(
    recipe: Recipe, launcher: Launcher | None = None, watch: Watcher | None = None, carried: Collection[str] = ()
) -> dict[str, Any]:
    """Start or continue the recipe's run, with the launcher if one is given. A finished run is left as it is."""
    storage = storage_location(recipe.storage)
    run = RunFolder(storage / str(recipe.name))
    uri = store_of(run.location, "run", recipe.mlflow.uri)
    log.info("Run folder: %s", run.location)
    recipe = with_pinned_models(recipe)
    check_model(recipe)
    with contextlib.ExitStack() as held:
        held.enter_context(user_code.using(user_code.collect(recipe.code_references)))  # a later edit changes nothing
        if needs_workers := run.result() is None:
            check_reachable(uri)
            if launcher is None:
                held.enter_context(connection.joined(recipe.ray.address))
                placement = place_run(recipe, capacity_at(recipe.ray.address))
                shared_paths.check_storage(storage)

        data = run_data.open_for_run(recipe, run, storage)
        if needs_workers and launcher is None:
            shared_paths.check_data(data)
        plan = make_plan(recipe, storage, data, carried)
        plan.check_its_folder()
        if run.is_done():
            log.info("This run has already finished")
            _register(plan, uri)
            return run.result() or {}

        held.enter_context(lease.hold(run.location))
        plan.check_its_folder()  # another process may have had it in between
        if run.result() is not None:
            return _tracked(plan, uri, lambda _: {})
        run.start(plan.recipe, plan.fingerprint, **run_data.how_it_was_read(data))
        run.keep_code(plan.code, user_code.digests(plan.code))
        if plan.code:
            log.info("Stored with the run: %s", ", ".join(sorted(plan.code)))
        if not run.checkpoints.steps() and (commit := project_commit()):
            run.update_record(commit=commit)
        if plan.recipe.model.init and not run.starting_weights.is_file():  # workers may not reach the source
            taken = plan.starting_weights()
            run.starting_weights.write(safetensors.torch.save(plain_tensors(taken)))
            source = init_model.source_model(plan.recipe)
            log.info(ancestry.describe_start(plan.recipe.model.init, source, taken, plan.config))
            if changes := ancestry.describe_new_data(config_of(source), data):
                log.info(changes)
        if plan.recipe.model.init and not init_model.noted_origin(plan.recipe):  # at first, and after it has moved
            init_model.note_origin(run, plan.recipe)
        if plan.recipe.distill.teacher:
            copy_teacher(run, plan.recipe)
        ancestry.warn_of_seen_images(run, data)

        alone = None
        is_private = launcher is None and connection.is_private(recipe.ray.address)
        # Fitting a head has no steps to lose, and takes less time than another process would need for its imports.
        is_here = is_private and not plan.steps and placement.workers == 1 and not placement.gpu
        if is_private and not is_here:
            if plan.steps and not recipe.ray.workers and is_brief(plan, data):
                # A small model's threads would mostly wait for each other, and on a busy machine for very long.
                placement = replace(placement, workers=1, cpus=recipe.ray.cpus_per_worker or 1)
            if placement.workers == 1:  # it imports PyTorch while this process sets MLflow up
                alone = LoneWorker(train_worker.__module__, connection.usable_gpus()[1] if placement.gpu else {})
                held.callback(alone.close)

        def train(on_interrupt: Callable[[], None]) -> dict[str, Any]:
            if is_here:
                torch.set_num_threads(min(torch.get_num_threads(), placement.cpus))
                return train_worker(plan, 0, placement.device, placement.cpus)
            if launcher is None:
                if not alone:
                    held.enter_context(connection.connected(recipe.ray.address))
                log.info("Training %s (%s parameters) on %s", plan.config.name, f"{plan.parameters:,}", placement)
            launch = launcher or functools.partial(launch_workers, placement, alone)
            attempt = functools.partial(_attempt, plan, launch, watch, on_interrupt)
            result = Retries(recipe.ray.max_failures).run(attempt, run.checkpoints.newest_good)
            if alone:  # its GPU is free while the model is uploaded
                alone.close()
            return result

        return _tracked(plan, uri, train)


def _tracked(plan: Plan, uri: str, train: Callable[[Callable[[], None]], dict[str, Any]]) -> dict[str, Any]:
    """Call `train` inside the run's MLflow run, and leave that with a true status."""
    # MLflow takes seconds to import, so mistakes are refused first.
    from pipelines.runtime.training.tracker import Tracker

    run = RunFolder(plan.run)
    tracker = Tracker(uri, plan)
    try:
        tracker.start()
        result = run.result() or train(tracker.mark_killed)
        was_stopped = result["steps"] < plan.steps and not result.get("out_of_patience")
        result |= {"split": plan.scored_split, "stopped_early": was_stopped, "mlflow_run_id": tracker.run_id}
        run.write_result(result)
        run.starting_weights.remove()
        (run.teacher / WEIGHTS).remove()
    except KeyboardInterrupt:
        tracker.end("KILLED")
        raise KeyboardInterrupt("Interrupted. The same command continues from the last checkpoint.") from None
    except BaseException:
        tracker.end("FAILED")
        raise
    run.update_record(tracked=tracker.end("FINISHED"))
    _register(plan, uri)
    return result


def _register(plan: Plan, uri: str) -> None:
    if plan.recipe.mlflow.register:
        register_run(RunFolder(plan.run), plan.recipe.mlflow.register, uri)


def launch_workers(placement: Placement, alone: LoneWorker | None, plan: Plan, start_step: int) -> dict[str, Any]:
    """Train in the lone worker, or without one on Ray Train."""
    settings = plan.recipe.ray
    work = for_worker(functools.partial(train_worker, plan, start_step, cpus=placement.cpus), placement.cpus, plan.code)
    if alone:
        return alone.call(work, placement.device, settings.hang_minutes)
    return on_workers(work, placement, settings.wait_minutes, settings.hang_minutes, plan.run.name)


def _attempt(
    plan: Plan, launcher: Launcher, watch: Watcher | None, on_interrupt: Callable[[], None], step: int
) -> dict[str, Any]:
    journal.rewind(plan.run, step)
    if step:
        log.info("Continuing from step %d of %d", step, plan.steps)
    outcome = _launch(plan, step, launcher)
    try:
        _follow(plan, step, outcome, watch)
        return outcome.result()
    except KeyboardInterrupt:
        on_interrupt()
        save_now([RunFolder(plan.run)], outcome.running)
        raise


def _launch(plan: Plan, step: int, launcher: Launcher) -> Future[dict[str, Any]]:
    """Call the launcher in another thread, so that this one is free to show progress and to take signals."""
    outcome: Future[dict[str, Any]] = Future()

    def launch() -> None:
        try:
            outcome.set_result(launcher(plan, step))
        except BaseException as error:
            outcome.set_exception(error)

    outcome.set_running_or_notify_cancel()
    threading.Thread(target=launch, daemon=True).start()
    return outcome


def _follow(plan: Plan, step: int, outcome: Future[dict[str, Any]], watch: Watcher | None) -> None:
    with progress(plan.steps) as update:
        display = TrainingProgress(update, plan.steps, plan.recipe.train.batch_size)
        has_named_backend = False
        saved_step = step
        while True:
            has_ended = bool(wait([outcome], POLL_SECONDS).done)
            with contextlib.suppress(OSError, DataError):  # a hiccup of the storage is no reason to stop the workers
                for entry in journal.entries_after(plan.run, step):
                    if not has_named_backend:  # the workers chose it before their first report
                        has_named_backend = True
                        _name_backend(plan)
                    display.show(entry)
                    if watch:
                        watch(entry)
                    step = entry["step"]
                saved_step = _name_new_checkpoint(plan, saved_step, step)
            if has_ended:
                return


def _name_new_checkpoint(plan: Plan, known_step: int, reported_step: int) -> int:
    """Log the newest checkpoint if it is later than `known_step`, and return the later of the two steps."""
    checkpoints = RunFolder(plan.run).checkpoints
    # One beyond the last report may be a damaged one from an earlier attempt.
    newest = max([known_step, *(step for step in checkpoints.steps() if step <= reported_step)])
    if newest > known_step:
        log.info("Saved a checkpoint at step %d: %s", newest, checkpoints.folder(newest))
    return newest


def _name_backend(plan: Plan) -> None:
    hardware = (plan.run / "hardware.json").read_json()
    log.info("Back end: %s (%s)", hardware["backend"], hardware["backend_reason"])
    if plan.recipe.train.micro_batch_size == "auto":
        log.info("Micro-batches of up to %d images fit", RunFolder(plan.run).micro_batch.read_json()["size"])
