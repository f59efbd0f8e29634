"""`train --dry-run`."""

import json


def test_a_dry_run_shows_what_the_run_then_does_and_writes_nothing(cli, photos, shards, tmp_path):
    for data in (shards, photos):
        words = ["train", f"data.path={data}", "model.depths=1", "train.batch_size=8", "train.epochs=3", "--dry-run"]
        plan = json.loads(cli(*words, "--json")[1])
        assert (plan["classes"], plan["splits"]) == (["blue", "green", "red"], {"train": 48, "test": 15})
        assert plan["steps"] == 18 and f"{plan['parameters']:,} parameters" in cli(*words)[1]
    assert list(tmp_path.iterdir()) == []
