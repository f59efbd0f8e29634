"""`couplformer predict` on the terminal."""

import json

import pytest


def test_predict_labels_files_and_folders(cli, finished_run, photos):
    rows = json.loads(cli("predict", finished_run, photos / "test/red/0.png", photos / "test/blue", "--json")[1])
    assert [row["label"] for row in rows] == ["red"] + ["blue"] * 5
    assert sum(top["score"] for top in rows[0]["top"]) == pytest.approx(1, abs=1e-5)
