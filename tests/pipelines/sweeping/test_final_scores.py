"""A run that learns from a teacher without labels gets no score on `test`."""

from making import class_folders, small_recipe, train_here

import couplformer
from data_prep.files import Location
from data_prep.preparation import prepare
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.sweeping.final_scores import lacks_test_scores, stored_test_scores

BRIEF = "train.max_steps=1"


def test_agreement_with_a_teacher_is_no_score_on_test(tmp_path):
    for split, count in (("train", 8), ("test", 2)):
        class_folders(tmp_path / "source" / split, count, ["blue", "red"], seed=count)
    prepare(tmp_path / "source", data := tmp_path / "set")
    taught = [f"distill.teacher={tmp_path / 'teacher'}", "distill.labels=0"]
    results = [train_here(small_recipe(data, tmp_path, BRIEF, *words)) for words in (["name=teacher"], taught)]
    assert [result["split"] for result in results] == ["test", "test"]
    teacher, student = (stored_test_scores(RunFolder(Location.of(tmp_path / name))) for name in ("teacher", "run"))
    assert teacher["top1"] == results[0]["top1"] and student is None


def test_without_labels_the_teachers_threshold_decides_and_test_is_not_scored(tmp_path):
    for split, count in (("train", 8), ("val", 2), ("test", 2)):
        class_folders(tmp_path / "source" / split, count, ["blue", "red"], seed=count + len(split))
    prepare(tmp_path / "source", data := tmp_path / "set")
    train_here(small_recipe(data, tmp_path, "name=teacher", "train.epochs=8", "train.threshold=0.9999"))
    taught = [f"distill.teacher={tmp_path / 'teacher'}", "distill.labels=0", "train.epochs=8"]
    result = train_here(small_recipe(data, tmp_path, *taught, "train.threshold=false"))  # so that the two differ
    files = sorted((tmp_path / "source/val").rglob("*.png"))
    theirs, ours = (
        [answer.label for answer in couplformer.Predictor(tmp_path / name)(files)] for name in ("teacher", "run")
    )
    assert (theirs, ours) == (["blue"] * 4, ["blue", "blue", "red", "red"]) and result["top1"] == 50
    runs = [RunFolder(Location.of(tmp_path / name)) for name in ("teacher", "run")]
    assert [lacks_test_scores(run, Location.of(data)) for run in runs] == [True, False]
