"""The costs that a sweep stores for each architecture."""

import torch
from making import small_recipe
from shapes import coco_layout

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.preparation import prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.training.plan import make_plan
from pipelines.sweeping.costs import borrow_costs, measure_costs, stored_costs


def test_detectors_with_other_proposals_get_costs_of_their_own(tmp_path):
    prepare(coco_layout(tmp_path / "coco"), tmp_path / "set")
    words = [f"data.path={tmp_path / 'set'}", "data.image_size=48", "model.dim=8", "detection.channels=8", "name=a"]
    folder = Location.of(tmp_path)
    few, many = (
        make_plan(
            load_recipe("coco-small", [*words, f"detection.proposals={count}"]), folder, PreparedSet(folder / "set")
        )
        for count in (16, 100)
    )
    measure_costs({"few": few}, folder, 0, torch.device("cpu"))
    assert stored_costs({"few": few}, folder, 0) and not stored_costs({"many": many}, folder, 0)


def test_in_a_workflow_a_model_has_one_speed_with_its_spread_and_back_end(tmp_path, shards):
    folder = Location.of(tmp_path)
    ours, other = (
        make_plan(small_recipe(shards, tmp_path, *words), folder, PreparedSet(shards))
        for words in ([], ["model.heads=1"])
    )
    (folder / "report.html").write(b"")
    measure_costs({"a": ours}, folder / "search", 2, torch.device("cpu"))
    assert not borrow_costs({"b": ours}, folder / "final", 2)  # two sweeps that merely share a storage
    (folder / "workflow.json").write_json({})
    assert not borrow_costs({"b": ours, "c": other}, folder / "final", 2)
    assert borrow_costs({"b": ours}, folder / "final", 2)
    costs = stored_costs({"b": ours}, folder / "final", 2)[0]["b"]
    assert costs == stored_costs({"a": ours}, folder / "search", 2)[0]["a"]
    assert costs["images_per_second_std"] > 0 and costs["backend"] in ("cpu", "lean")
