import pytest

from pipelines.runtime.cluster import cards
from pipelines.runtime.cluster.capacity import Capacity, NodeGroup, _group
from pipelines.runtime.cluster.placement import Placement, place
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.config.recipe import RaySettings
from pipelines.runtime.errors import UsageError
from pipelines.runtime.training.plan import place_run

HEAD, GPU_NODE = NodeGroup(4, 0, 1), NodeGroup(96, 8, 1)
AUTOSCALING = Capacity([HEAD], [HEAD, NodeGroup(96, 8, 4)])


def fixed(*nodes):
    return Capacity(list(nodes), list(nodes))


@pytest.mark.parametrize(
    ("settings", "capacity", "expected"),
    [
        ({}, fixed(NodeGroup(2, 0, 1)), Placement(2, 1, False)),
        ({}, fixed(NodeGroup(12, 0, 1)), Placement(6, 2, False)),
        ({"workers": 1}, fixed(HEAD), Placement(1, 4, False)),
        ({}, fixed(HEAD, GPU_NODE, GPU_NODE), Placement(16, 12, True)),
        ({}, fixed(NodeGroup(192, 8, 1)), Placement(8, 24, True)),
        ({"gpu": False, "workers": 2}, fixed(GPU_NODE), Placement(2, 48, False)),
        ({}, AUTOSCALING, Placement(8, 12, True)),
        ({"workers": 32}, AUTOSCALING, Placement(32, 12, True)),
    ],
)
def test_all_gpus_else_all_cores(settings, capacity, expected):
    assert place(RaySettings(**settings), 128, capacity) == expected


@pytest.mark.parametrize(
    ("settings", "batch", "capacity", "message"),
    [
        ({"workers": 5}, 128, fixed(HEAD), "at most 4"),
        ({"workers": 33}, 128, AUTOSCALING, "at most 32"),
        ({"gpu": True}, 128, fixed(HEAD), "no GPU"),
        ({"workers": 4}, 6, fixed(HEAD), "train.batch_size=6"),
    ],
)
def test_what_can_never_run_is_refused(settings, batch, capacity, message):
    with pytest.raises(UsageError, match=message):
        place(RaySettings(**settings), batch, capacity)


@pytest.mark.parametrize(
    ("words", "workers"), [(["finetune"], 2), (["finetune", "ray.workers=8"], 8), (["cifar10"], 8), (["coco"], 8)]
)
def test_by_default_a_classifier_gets_16_images_on_each_gpu(words, workers):
    assert place_run(load_recipe(words[0], words[1:]), fixed(GPU_NODE)).workers == workers


def test_nodes_whose_cards_pytorch_lacks_are_avoided(monkeypatch):
    monkeypatch.setattr("couplformer.hardware._built_architectures", lambda: "sm_75 sm_80 sm_90")
    cards._is_unsupported.cache_clear()
    old, new = (_group({"CPU": 16, "GPU": 2, f"accelerator_type:{name}": 1}, 1) for name in ("V100", "A100"))
    cards._is_unsupported.cache_clear()

    placement = place(RaySettings(), 128, fixed(old, new))
    assert (placement.workers, placement.gpu) == (2, True)
    assert placement.label_selector == {"ray.io/accelerator-type": "!in(V100)"}
    assert not place(RaySettings(), 128, fixed(old)).gpu
    with pytest.raises(UsageError, match="no GPU that PyTorch can use"):
        place(RaySettings(gpu=True), 128, fixed(old))
