"""Each input image gets exactly one answer, under a name that is its own."""

import io
import json
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import encoded, picture
from PIL import Image
from servers import web_server
from small_models import CONFIGS, saved

import couplformer
from data_prep.files import Location
from pipelines.predicting import execution
from pipelines.predicting.folder import PredictionFolder


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(execution, "PART_SIZE", 4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(CONFIGS["classification"], tmp_path_factory.mktemp("names") / "model")


@pytest.fixture
def answers(cli, model):
    """Predicts into Parquet, and returns each name's score, which tells the images apart."""

    def run(*words, out="out.parquet"):
        status, text, error = cli("predict", model, *words, "--out", out, "--json")
        assert status == 0, error
        rows = pq.read_table(out).to_pylist()
        assert len({row["image"] for row in rows}) == len(rows) == json.loads(text)["images"]
        return {row["image"]: row["score"] for row in rows}

    return run


def image(number, kind="PNG"):
    return encoded(picture(np.random.default_rng(number).integers(0, 255, 3), (8, 8), number), kind)


def scores_of(model, images):
    found = couplformer.Predictor(model)(list(images.values()))
    return pytest.approx({name: answer.score for name, answer in zip(images, found, strict=True)}, abs=1e-6)


def write(files):
    for name, content in files.items():
        Location.of(name).write(content, durable=False)
    return files


def packed(suffix, members):
    content = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(content, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return content.getvalue()
    with tarfile.open(fileobj=content, mode="w" if suffix == ".tar" else "w:gz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def random_tree(random, depth=0):
    """Return some files by their paths, and the images in them by the names that they should get."""
    files = {}
    images = {}
    for number in range(random.integers(1, 5)):
        folder = random.choice(["", "train/cat/", "train/dog/", "test/", "A/", "B/", "é ü/"])
        if depth < 2 and random.random() < 0.45:
            suffix = random.choice([".tar", ".tar", ".zip", ".tar.gz"])
            members, inside = random_tree(random, depth + 1)
            files[f"{folder}{number}{suffix}"] = packed(suffix, members)
            images |= {f"{folder}{number}{suffix}:{name}": content for name, content in inside.items()}
            continue
        suffix, kind = [(".png", "PNG"), (".JPG", "JPEG"), ("", "JPEG"), (".dat", "PNG")][random.integers(4)]
        files[f"{folder}{number}{suffix}"] = images[f"{folder}{number}{suffix}"] = image(random.integers(1 << 30), kind)
        if label := random.choice(["", ".cls", ".json", ".txt"]):
            files[f"{folder}{number}{label}"] = b"1"
    return files | {"README": b"BMX bicycles", "._0.png": b"clutter"}, images


@pytest.mark.parametrize("seed", range(20))
def test_over_any_mix_the_names_are_the_inputs_images_once_each(seed, answers, cli, model):
    random = np.random.default_rng(seed)
    expected = {}
    for root in ("one", "two"):
        files, images = random_tree(random)
        write({f"{root}/{name}": content for name, content in files.items()})
        expected |= {f"{root}/{name}": content for name, content in images.items()}
    again = f"two/{next(iter(files))}"  # a file that its folder also holds

    printed = json.loads(cli("predict", model, "one", "two/", again, "--json")[1])
    assert sorted(row["image"] for row in printed) == sorted(expected)
    assert {row["image"]: row["score"] for row in printed} == scores_of(model, expected)
    answers("one")
    assert answers("one", "two", again) == scores_of(model, expected)

    os.rename("two", "moved")
    moved = {name.replace("two/", "moved/", 1): content for name, content in expected.items()}
    assert answers("one", "moved") == scores_of(model, moved)


def test_an_archives_unlabelled_split_and_shards_beside_a_picture_are_answered(answers, model):
    members = {"set/train/cat/0.png": image(0), "set/train/dog/0.png": image(1), "set/test/0.png": image(2)}
    write({"set.zip": packed(".zip", members), "A/0.tar": packed(".tar", {"0.png": image(3)}), "A/cover.png": image(4)})
    write({"B/0.tar": packed(".tar", {"0.png": image(5)})})
    expected = {f"set.zip:{name}": content for name, content in members.items()}
    expected |= {"A/0.tar:0.png": image(3), "A/cover.png": image(4), "B/0.tar:0.png": image(5)}
    assert answers("set.zip", "A", "B/0.tar") == scores_of(model, expected)
    assert set(answers("{A,B}/0.tar", out="pattern.parquet")) == {"A/0.tar:0.png", "B/0.tar:0.png"}


def test_a_tars_links_and_repeated_names_each_get_a_row(answers, model):
    write({"a.png": image(0), "b.png": image(1)})
    os.link("a.png", "hard.png")
    os.symlink("b.png", "soft.png")
    with tarfile.open("0.tar", "w") as tar:
        for file, name in [("a.png", None), ("b.png", None), ("hard.png", None), ("soft.png", None)]:
            tar.add(file, name)
        write({"c.png": image(2)})
        tar.add("c.png", "same.png")
        write({"d.png": image(3)})
        tar.add("d.png", "same.png")
    numbers = {"a.png": 0, "b.png": 1, "hard.png": 0, "soft.png": 1, "same.png": 2, "same.png (2)": 3}
    assert answers("0.tar") == scores_of(model, {f"0.tar:{name}": image(number) for name, number in numbers.items()})


def test_rows_without_a_label_are_answered_in_a_table_and_in_parquet(answers, model):
    images = write({f"set/images/{number}.png": image(number) for number in range(3)})
    write({"set/labels.csv": b"image,label\nimages/0.png,cat\nimages/1.png,\nimages/2.png,dog\n"})
    assert answers("set/labels.csv") == scores_of(model, {name[4:]: content for name, content in images.items()})

    write({"hub/cover.png": image(9)})
    column = [{"bytes": image(number), "path": None} for number in range(2)]
    pq.write_table(pa.table({"image": column, "label": [-1, -1]}), "hub/test.parquet")
    pq.write_table(pa.table({"image": ["a.png"], "label": [1]}), "hub/notes.parquet")
    expected = {"hub/cover.png": image(9), "hub/test.parquet[0]": image(0), "hub/test.parquet[1]": image(1)}
    for _ in range(2):  # the second time, the folder also holds the answers
        assert answers("hub", out="hub/out.parquet") == scores_of(model, expected)


def test_two_prepared_sets_keep_their_images_apart(answers, shards):
    shutil.copytree(shards, "first")
    shutil.copytree(shards, "second")
    alone = answers("first", out="alone.parquet")
    assert "train/red/0.png" in alone
    assert set(answers("first", "second")) == {f"{source}:{name}" for source in ("first", "second") for name in alone}
    os.rename("first", "renamed")
    assert answers("renamed", out="alone.parquet") == alone


def test_a_changed_file_or_archive_is_answered_again_and_the_other_rows_stay(answers, model):
    images = write({f"new/{number}.bmp": image(number, "BMP") for number in range(6)})
    write({"new/a.zip": packed(".zip", {"0.png": image(10), "1.png": image(11)})})
    answers("new")
    images |= write({"new/1.bmp": image(7, "BMP")})  # of the same size
    write({"new/a.zip": packed(".zip", {"0.png": image(12)})})
    os.remove("new/0.bmp")
    assert answers("new") == scores_of(model, images | {"new/a.zip:0.png": image(12)})


def test_a_kill_while_old_rows_are_taken_out_doubles_and_loses_none(answers, model, cli, monkeypatch):
    images = write({f"new/{number}.png": image(number) for number in range(6)})
    answers("new")
    images |= write({"new/1.png": image(7)})

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PredictionFolder, "_write_entries", killed)
        assert cli("predict", model, "new", "--out", "out.parquet")[0] == 130
    assert not os.path.exists("out.parquet/_SUCCESS")
    assert answers("new") == scores_of(model, images)


@pytest.mark.parametrize("move", [shutil.move, lambda *folders: shutil.copytree(*folders, copy_function=shutil.copy)])
def test_a_project_that_is_moved_or_copied_with_its_answers_keeps_one_row_each(answers, monkeypatch, tmp_path, move):
    write({f"old/photos/{number}.png": image(number) for number in range(5)})
    monkeypatch.chdir("old")
    before = answers("photos")
    move(tmp_path / "old", tmp_path / "new")
    monkeypatch.chdir(tmp_path / "new")
    assert answers("photos") == pytest.approx(before, abs=1e-6)


def test_a_copy_with_new_times_replaces_the_deleted_original_but_other_images_do_not(answers, model):
    images = {f"{number}.bmp": image(number, "BMP") for number in range(3)}
    write({f"old/{name}": content for name, content in images.items()})
    write({"old/a.zip": packed(".zip", {"0.png": image(3)})})
    answers("old")
    shutil.copytree("old", "copy", copy_function=shutil.copy)
    shutil.rmtree("old")
    expected = {f"copy/{name}": content for name, content in (images | {"a.zip:0.png": image(3)}).items()}
    assert answers("copy") == scores_of(model, expected)

    other = write({"next/0.bmp": image(9, "BMP")})
    shutil.copystat("copy/0.bmp", "next/0.bmp")  # the same name, size and time
    shutil.rmtree("copy")
    assert answers("next") == scores_of(model, expected | other)


def test_another_image_under_the_same_relative_path_gets_its_whole_path(answers, model, monkeypatch, tmp_path):
    write({"a/photos/0.png": image(0), "b/photos/0.png": image(1)})
    for folder in ("a", "b"):
        monkeypatch.chdir(tmp_path / folder)
        found = answers("photos", out=tmp_path / "out.parquet")
    assert found == scores_of(model, {"photos/0.png": image(0), f"{tmp_path}/b/photos/0.png": image(1)})


def test_on_s3_shards_archives_and_changed_files_are_answered(cli, model, bucket):
    write({f"{bucket}/new/0.tar": packed(".tar", {"0.png": image(0)}), f"{bucket}/new/photo": image(1, "JPEG")})
    write({f"{bucket}/new/a.zip": packed(".zip", {"0.png": image(2)})})
    images = {"0.tar:0.png": image(0), "a.zip:0.png": image(2)}
    for content in (image(3), image(4, "JPEG")):
        write({f"{bucket}/new/photo": content})
        assert cli("predict", model, f"{bucket}/new", "--out", "out.parquet")[0] == 0
        rows = pq.read_table("out.parquet").to_pylist()
        found = {row["image"].removeprefix(f"{bucket}/new/"): row["score"] for row in rows}
        assert len(rows) == 3 and found == scores_of(model, images | {"photo": content})


def test_the_login_of_an_address_is_in_no_name(answers, cli, model, tmp_path, monkeypatch):
    monkeypatch.setenv("COUPLFORMER_LOGINS", "{}")
    write({"site/a.png": image(0), "site/0.tar": packed(".tar", {"0.png": image(1)})})
    with web_server(tmp_path / "site", login="ada:open-sesame") as server:
        address = server.url.replace("://", "://ada:open-sesame@")
        found = answers(f"{address}/a.png", f"{address}/0.tar")
        assert cli("predict", model, f"{address}/a.png")[1].startswith(f"{server.url}/a.png: ")
    assert set(found) == {f"{server.url}/a.png", f"{server.url}/0.tar:0.png"}


def test_long_and_equal_names_get_drawings_of_their_own_which_are_never_taken_for_input(cli, tmp_path):
    segmenter = saved(CONFIGS["segmentation"], tmp_path / "model")
    names = ["é" * 121 + "1.png", "é" * 121 + "2.png", "a/0.png", "b/0.png", "b/0.mask.png", "photo"]
    write({f"new/{name}": encoded(picture(size=(8 + number, 8))) for number, name in enumerate(names)})
    for _ in range(2):
        status, out, error = cli("predict", segmenter, "new", "--draw", "new", "--json")
        assert status == 0, error
        widths = {row["image"]: Image.open(row["mask"]).width for row in json.loads(out)}
        assert widths == {f"new/{name}": 8 + number for number, name in enumerate(names)}


@pytest.mark.parametrize("archives", [["a.zip"], ["a.zip", "b.zip"]])
def test_a_folder_of_format_1_keeps_one_row_each_when_its_inputs_are_named_again(
    answers, cli, model, tmp_path, archives
):
    write({name: packed(".zip", {"0.png": image(3 + number)}) for number, name in enumerate(archives)})
    write({"new/0.png": image(0), "tars/0.tar": packed(".tar", {"0.png": image(2)})})
    before = answers("new", "tars", *archives)
    plan = tmp_path / "out.parquet/_plan"
    entries = pq.read_table(plan / "000000.entries")
    pq.write_table(entries.drop_columns(["source", "original_size"]), plan / "000000.entries")
    signatures = {str(tmp_path / name): "0" * 12 for name in ("tars", *archives)}
    record = json.loads((plan / "prediction.json").read_text()) | {"format_version": 1, "sources": signatures}
    (plan / "prediction.json").write_text(json.dumps(record))
    if len(archives) > 1:
        status, _, error = cli("predict", model, "a.zip", "--out", "out.parquet")
        assert status == 2 and f"Also name {tmp_path / 'b.zip'}" in error
    assert answers("new") == pytest.approx(before, abs=1e-6)
    assert answers("new", "tars", *archives) == pytest.approx(before, abs=1e-6)
