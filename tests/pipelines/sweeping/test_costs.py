"""The costs that a sweep stores for each architecture."""

import torch
from shapes import coco_layout

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.preparation import prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.training.plan import make_plan
from pipelines.sweeping.costs import measure_costs, stored_costs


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
