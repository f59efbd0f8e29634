"""Run a grid, a random search or Optuna's search on Ray Tune, and tabulate it.

The same command again runs only what is unfinished.

examples:
  couplformer sweep merges-small --dry-run
  couplformer sweep merges-small data.path=shards/cifar10
  couplformer sweep my-sweep.yaml 'seeds=[0, 1, 2]' 'grid.train.lr=[1e-3, 3e-3]'
  couplformer sweep finetune data.path=photos/ folds=5     # cross-validate a recipe
"""

import logging
import shlex

from pipelines.runtime.console.options import REQUIRED, CommandOptions, flag, positional
from pipelines.runtime.console.output import Output, counted


class Options(CommandOptions):
    sweep: str = positional(REQUIRED, "a shipped name or a YAML file", "SWEEP")
    overrides: list[str] = positional([], "a key of the sweep, or of every trial's recipe", "key=value")
    dry_run: bool = flag(False, "check and list the trials, and run nothing")


def run(options: Options) -> Output:
    from pipelines.runtime.console import tables
    from pipelines.runtime.storage.records import has_former_defaults
    from pipelines.runtime.storage.run_folder import RunFolder
    from pipelines.sweeping.definition import load_sweep
    from pipelines.sweeping.execution import run_sweep, sweep_folder
    from pipelines.sweeping.extending import extending, family_of
    from pipelines.sweeping.report import unfinished_trials
    from pipelines.sweeping.search import Search
    from pipelines.sweeping.trials import check_effects, list_trials

    sweep = load_sweep(options.sweep, options.overrides)
    logging.getLogger("pipelines.sweep").info("Checking the trials")
    trials = list_trials(sweep, check_models=False)
    family = family_of(options.sweep, options.overrides)
    sweep = extending(sweep, trials, family, sweep_folder(sweep, trials).parent)
    folder = sweep_folder(sweep, trials)
    if has_former_defaults(folder):  # a sweep of an earlier release goes on as it began
        sweep = load_sweep(options.sweep, options.overrides, is_former=True).model_copy(update={"name": sweep.name})
        trials = list_trials(sweep)
    else:
        trials = list_trials(sweep)
        check_effects(sweep, trials)
    if options.dry_run:
        search = Search(sweep, trials, folder)
        rows = []
        for trial in search.trials():
            stored = RunFolder(folder / trial.name)
            if stored.result():
                status = "finished"
            elif stored.exists():
                status = "started"
            else:
                status = "new"
            rows.append({"trial": trial.name, **trial.axes, **trial.repeat, "status": status})
        text = f"{tables.markdown(rows)}\n\n{counted(len(rows), 'trial')} in {folder}"
        if search.trials_left:
            text += f", and up to {search.trials_left} more that Optuna will propose"
        return Output({"sweep": folder.uri, "trials": rows}, text)

    result = run_sweep(sweep, trials, family)
    text = f"{result.pop('text')}\n\nTables, LaTeX, plots and report.html: {folder}"
    if result["best"] and sweep.folds:
        command = f"couplformer train {shlex.quote(result['best']['run'])} name=NAME"
        text += f"\nTo train on every fold: {command} data.folds=null data.fold=null data.holdout=0"
    elif result["best"]:
        longer = "train.epochs=N" if all(trial.recipe.train.epochs for trial in trials) else "--more N"
        text += f"\nTo train the best for longer: couplformer train {shlex.quote(result['best']['run'])} {longer}"
    return Output(result, text, status=1 if unfinished_trials(result) else 0)


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
