"""Wrong labels and near-duplicates, found from each image's nearest neighbours."""

import csv
import shutil

import numpy as np
import pytest
from making import COLOURS, class_folders, picture
from PIL import Image

import couplformer
from couplformer.prediction import neighbours


def test_a_rare_class_is_not_outvoted_and_only_copies_are_duplicates():
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [60, 60, 3])
    embeddings = (2 * random.normal(size=(3, 64))[labels] + random.normal(size=(123, 64))).astype(np.float32)
    embeddings[70] = embeddings[65] + 0.1
    labels[5] = 1
    found = neighbours.nearest_neighbours(embeddings)
    doubts = neighbours.doubtful_labels(found, labels)
    assert [(one.row, one.rival) for one in doubts if one.rivals_support > one.support] == [(5, 0)]
    assert [pair[:2] for pair in neighbours.near_duplicates(found)] == [(65, 70)]


@pytest.mark.parametrize("words", [[], ["--int8"]])
def test_the_review_finds_a_wrong_label_and_a_copy_across_splits(finished_run, tmp_path, cli, words):
    source = tmp_path / "source"
    class_folders(source / "train", per_class=12, seed=3)
    class_folders(source / "val", per_class=2, seed=4)
    picture(COLOURS["red"], seed=9).save(source / "train/blue/really red.png")
    shutil.copy(source / "train/green/3.png", source / "val/green/again.png")
    status, _, error = cli("evaluate", finished_run, "--data", source, "--split", "all", "--review", "review", *words)
    assert status == 0, error

    def first_row(name):
        assert Image.open(tmp_path / f"review/{name}.png").width > 100
        return next(csv.DictReader((tmp_path / f"review/{name}.csv").read_text().splitlines()))

    wrong, pair, mistake = map(first_row, ("wrong-labels", "near-duplicates", "mistakes"))
    assert (wrong["image"], wrong["label"], wrong["other label"]) == ("train/blue/really red.png", "blue", "red")
    assert list(pair.values())[:4] == ["train/green/3.png", "train", "val/green/again.png", "val"]
    answer = couplformer.Predictor(finished_run)(source / mistake["image"])
    assert float(mistake["score of the answer"]) == pytest.approx(answer.score, abs=0.02 if words else 1e-5)
