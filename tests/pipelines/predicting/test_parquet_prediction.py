"""`predict` into Parquet, in this process. test_faults.py runs it on Ray Data."""

import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow.parquet as pq
import pytest
from making import class_folders, files_in
from servers import web_server

import couplformer
from data_prep.files import Location
from pipelines.predicting import execution
from pipelines.predicting.worker import PartWorker


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(execution, "PART_SIZE", 4)


@pytest.fixture
def predict(cli, finished_run, tmp_path):
    def run(*words, out="out.parquet"):
        status, text, error = cli("predict", finished_run, *words, "--out", out, "--json")
        assert status == 0, error
        rows = pq.read_table(tmp_path / out).to_pylist()
        summary = json.loads(text)
        assert (summary["images"], summary["unreadable"]) == (len(rows), sum(bool(row["error"]) for row in rows))
        return rows

    return run


def test_the_rows_are_predicts_answers_and_a_broken_image_has_its_error(predict, cli, finished_run, tmp_path):
    class_folders(tmp_path / "new", 3)
    for number in range(5):  # a whole part of them
        (tmp_path / f"new/a{number}.jpg").write_bytes(b"not an image"[:number])
    rows = predict("new", "new/red/0.png", "--top", 2, "--embeddings", "out.parquet")
    expected = {row["image"]: row for row in json.loads(cli("predict", finished_run, "new", "--top", 2, "--json")[1])}
    assert sorted(row["image"] for row in rows) == sorted(expected)
    predictor = couplformer.Predictor(finished_run)
    for row in rows:
        theirs = expected[row["image"]]
        if "error" in theirs:
            assert theirs["error"].endswith(row["error"]) and row["label"] is row["embedding"] is None
        else:
            assert (row["label"], len(row["top"]), row["error"]) == (row["image"].split("/")[1], 2, None)
            assert row["score"] == pytest.approx(theirs["score"], abs=1e-5)
            assert np.allclose(row["embedding"], predictor.embed(row["image"])[0], atol=1e-4)


def test_it_continues_with_the_parts_that_are_left_and_with_new_files(
    predict, cli, finished_run, tmp_path, monkeypatch
):
    source = class_folders(tmp_path / "new", 4)
    usual = PartWorker.predict
    begun = []

    def interrupted(worker, number):
        begun.append(number)
        if begun == [0, 1]:
            raise KeyboardInterrupt
        usual(worker, number)

    monkeypatch.setattr(PartWorker, "predict", interrupted)
    status, _, error = cli("predict", finished_run, "new", "--out", "out.parquet")
    assert status == 130 and "same command continues" in error and not (tmp_path / "out.parquet/_SUCCESS").exists()
    shutil.copy(source / "red/0.png", source / "blue/00.png")  # it sorts into the part that is written
    (source / "red/3.png").unlink()
    rows = predict(source)
    assert begun == [0, 1, 1, 2, 3] and len(rows) == 13 and rows[-1]["image"] == f"{source}/blue/00.png"
    assert {row["image"]: row["error"] for row in rows if row["error"]} == {"new/red/3.png": "no such file"}

    before = files_in(tmp_path / "out.parquet")
    assert predict("new") == rows and files_in(tmp_path / "out.parquet") == before and "_SUCCESS" in before
    status, _, error = cli("predict", finished_run, "new", "--out", "out.parquet", "--top", 1)
    assert status == 2 and "--top: 5 -> 1" in error


def test_archives_shards_and_named_sets_need_no_labels(predict, photos, tmp_path):
    files = sorted((photos / "test").rglob("*.png"))
    (tmp_path / "tars").mkdir()
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped, tarfile.open(tmp_path / "tars/0.tar", "w") as tar:
        for file in files:
            zipped.write(file, name := f"{file.stem}.{file.parent.name}.png")
            tar.add(file, name)
    rows = predict("a.zip", "tars")
    assert len(rows) == 2 * len(files) and all(row["image"].endswith(f".{row['label']}.png") for row in rows)
    assert not list(tmp_path.glob("out.parquet/_plan/*.images"))  # the unpacked copies are gone


def test_bare_pixels_are_read_as_prepare_reads_them(predict, tmp_path, monkeypatch):
    from sklearn import datasets

    digits = datasets.load_digits()
    digits.images, digits.target = digits.images[:30], digits.target[:30]
    monkeypatch.setattr(datasets, "load_digits", lambda: digits)
    from data_prep.preparation import prepare

    prepare("digits", tmp_path / "prepared")
    direct, prepared = (predict(source, out=f"{source}.parquet") for source in ("digits", "prepared"))
    assert {row["image"]: row["score"] for row in direct} == pytest.approx(
        {row["image"]: row["score"] for row in prepared}, abs=1e-5
    )


def test_the_terminal_takes_the_same_inputs(predict, cli, finished_run, shards):
    printed = json.loads(cli("predict", finished_run, shards, "--split", "test", "--json")[1])
    stored = predict(shards, "--split", "test")
    assert len(printed) == 15
    assert [(row["image"], row["label"]) for row in printed] == [(row["image"], row["label"]) for row in stored]


def test_a_remote_prepared_set_is_read_in_runs_and_checked(predict, cli, finished_run, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    [first, *_] = (row for row in pq.read_table(copy / "index.parquet").to_pylist() if row["split"] == "test")
    with open(copy / first["shard"], "r+b") as shard:
        shard.seek(first["offset"] + 50)
        shard.write(b"altered")
    with web_server(copy) as server:
        rows = predict(server.url, "--split", "test")
    assert len(rows) == 15 and sum(size > 2 * first["size"] for size in server.sent[-4:]) >= 3
    assert [row["image"] for row in rows if "checksum" in (row["error"] or "")] == [first["source"]]
    assert all(f"{row['label']}/" in row["image"] for row in rows if not row["error"])

    (copy / first["shard"]).unlink()
    status, _, error = cli("predict", finished_run, copy, "--out", "other.parquet")
    assert status == 2 and f"{first['shard']} is missing" in error


def test_a_folder_on_s3_is_answered_into_s3(cli, finished_run, photos, bucket):
    Location.of(f"{bucket}/new/a/red.png").write((photos / "test/red/0.png").read_bytes())
    for _ in range(2):
        status, _, error = cli("predict", finished_run, f"{bucket}/new", "--out", f"{bucket}/out.parquet")
        assert status == 0, error
    out = Location.of(f"{bucket}/out.parquet")
    assert out.children() == ["_SUCCESS", "_plan", "part-000000.parquet"]
    [row] = pq.read_table(io.BytesIO((out / "part-000000.parquet").read())).to_pylist()
    assert (row["image"], row["label"]) == (f"{bucket}/new/a/red.png", "red")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("new --out new.parquet", "holds other files"),
        ("new --out file.parquet", "is a file"),
        ("new --out a.parquet --split test", "needs a prepared set"),
        ("new --out a.parquet --embeddings b.parquet", "--embeddings a.parquet"),
        ("new --out a.parquet --workers 999", "lower --workers"),
        ("new --workers 2", "needs --out NAME.parquet"),
        ("nowhere --out a.parquet", "does not exist"),
        ("file.parquet --out a.parquet", "no images to predict"),
    ],
)
def test_mistakes_are_refused(cli, finished_run, tmp_path, words, cause):
    shutil.copytree(class_folders(tmp_path / "new", 1), tmp_path / "new.parquet")
    (tmp_path / "file.parquet").write_text("mine")
    status, _, error = cli("predict", finished_run, *words.split())
    assert status == 2 and cause in error and (tmp_path / "file.parquet").read_text() == "mine"
