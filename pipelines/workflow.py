"""Run a graph of stages, from the data to a report.

The same command again runs only what has changed or is unfinished.

examples:
  couplformer workflow quickstart
  couplformer workflow couplformer-paper data.path=shards/cifar10 --dry-run
  couplformer workflow my-workflow.yaml stages.coupled.train.lr=3e-4 --force speed
"""

from pipelines.runtime.console.options import REQUIRED, CommandOptions, flag, positional
from pipelines.runtime.console.output import Output


class Options(CommandOptions):
    workflow: str = positional(REQUIRED, "a shipped name or a YAML file", "WORKFLOW")
    overrides: list[str] = positional([], "stages.NAME.key, or a recipe key for all training", "key=value")
    dry_run: bool = flag(False, "check and draw the graph, with what is cached, and run nothing")
    force: list[str] = flag([], "run this stage again; may be repeated", "STAGE", action="append")


def run(options: Options) -> Output:
    from pipelines.sweeping.presentation import best_sentence
    from pipelines.workflows.definition import load_workflow
    from pipelines.workflows.drawing import draw
    from pipelines.workflows.execution import open_ledger, run_workflow, summary

    workflow = load_workflow(options.workflow, options.overrides)
    if options.dry_run:
        ledger = open_ledger(workflow, options.force)
        result = summary(ledger, ledger.survey()[0], {})
    else:
        result = run_workflow(workflow, options.force)

    rows = result["stages"]
    lines = [f"Folder: {workflow.folder}"]
    done = [row for row in rows if "value" in row and not options.dry_run]
    lines += [
        f"{row['stage']}: {best_sentence(row['value'])}"
        for row in done
        if row["run"] == "sweep" and row["value"]["best"]
    ]
    for row in done:
        if row["run"] == "report":
            if "latex" in row["value"]:
                lines.append(f"LaTeX:  {workflow.folder / row['stage']}.tex")
            lines.append(f"Report: {workflow.folder / row['stage']}.html")
    return Output(result, "\n".join([draw(rows), "", *lines]), status=int(any("error" in row for row in rows)))


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
