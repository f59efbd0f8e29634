"""Models and data of different kinds together: each pair works, or is refused with its cause."""

import json

from making import small_recipe, train_here
from masks import label_table

from data_prep.dataset import PreparedSet
from data_prep.preparation import prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.training.plan import outline

BRIEF = "train.max_steps=1"


def test_several_labels_keep_a_classifiers_size_and_warn_of_a_missing_column(finished_run, cli, tmp_path):
    table = label_table(tmp_path)
    prepare(table, tmp_path / "set")
    recipe = load_recipe("quickstart", ["model.name=auto", f"model.init={finished_run}", f"data.path={table}"])
    assert outline(recipe, PreparedSet(tmp_path / "set").manifest)[0].preprocessing.size == (16, 16)

    train_here(small_recipe(tmp_path / "set", tmp_path, BRIEF))
    table.write_text("\n".join(line.rpartition(",")[0] for line in table.read_text().splitlines()))
    status, out, error = cli("evaluate", "run", "--data", table, "--json")
    assert status == 0 and json.loads(out)["count"] == 24 and "never names the labels ['blue']" in error
