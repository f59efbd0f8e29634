"""Fixtures that write a workflow, and run it without Ray."""

import pytest
import yaml
from workflow_parts import TINY

from pipelines.runtime.cluster.capacity import Capacity, NodeGroup
from pipelines.workflows.definition import load_workflow
from pipelines.workflows.ledger import Ledger
from pipelines.workflows.work import StageContext


@pytest.fixture
def write(tmp_path, photos):
    def write(top=None, **stages):
        stages = {"data": {"run": "prepare", "source": str(photos)}} | stages
        tree = {"storage": str(tmp_path / "runs"), "set": TINY, "stages": stages} | (top or {})
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
        return str(tmp_path / "mine.yaml")

    return write


@pytest.fixture
def run_here(finished_run):
    """The stages one after the other, in this process; returns the names of those that ran."""

    def run(file, *overrides, forced=(), interrupted=False):
        ledger, ran = Ledger(load_workflow(file, overrides), forced), []
        (ledger.workflow.folder / "workflow.json").write_json(
            {"format_version": 1, "rounds": ledger.round - interrupted}
        )
        one_core = Capacity([NodeGroup(1, 0, 1)], [NodeGroup(1, 0, 1)])
        for name, stage in ledger.workflow.stages.items():
            entry = ledger.done[name] = ledger.entry_of(stage, ledger.work_of(stage))
            if not entry.is_cached:
                uri = f"sqlite:///{finished_run.parent}/mlflow.db"
                entry.finish(entry.work.run(StageContext(entry.folder, entry.work.demand(one_core), uri, "none")))
                ran.append(name)
        return ran

    return run
