"""The cores and GPUs that a stage asks for."""

import pytest

from pipelines.runtime.cluster.capacity import Capacity, NodeGroup
from pipelines.workflows.definition import load_workflow
from pipelines.workflows.ledger import Ledger
from pipelines.workflows.work import StageContext


def test_a_benchmark_asks_for_a_node_that_exists_and_for_quiet(write):
    ledger = Ledger(load_workflow(write({"set": {}}, speed={"run": "benchmark", "models": ["resnet18"]})))
    nodes = [NodeGroup(64, 0, 1), NodeGroup(16, 1, 1)]
    data, speed = (ledger.work_of(stage).demand(Capacity(nodes, nodes)) for stage in ledger.workflow.stages.values())
    assert (speed.cpus, speed.gpus) == (16, 1) and data.disturbs(speed) and not speed.disturbs(data)


@pytest.mark.parametrize(
    ("device", "gpu", "reserved", "used"),
    [("auto", "auto", 1, "auto"), ("auto", False, 0, "cpu"), ("cuda:3", False, 1, "cuda"), ("cpu", "auto", 0, "cpu")],
)
def test_a_stage_uses_a_gpu_only_if_it_has_reserved_one(write, device, gpu, reserved, used):
    speed = {"run": "benchmark", "models": ["resnet18"], "device": device}
    workflow = load_workflow(write({"set": {}, "ray": {"gpu": gpu}}, speed=speed))
    work = Ledger(workflow).work_of(workflow.stages["speed"])
    demand = work.demand(Capacity([NodeGroup(16, 4, 1)], [NodeGroup(16, 4, 1)]))
    options = work.set_up(work.options, StageContext(workflow.folder, demand, "", ""))
    assert (demand.gpus, options.device) == (reserved, used)
