import json
import re

import numpy as np
import pytest
from layouts import write
from making import COLOURS, class_folders, encoded, picture
from PIL import Image
from shapes import coco_layout

from data_prep import labels, sources
from pipelines.runtime.inputs import sample_picture


def test_a_dry_run_shows_the_reading_and_writes_nothing(cli, tmp_path):
    rows = "".join(f"{number},{'ab'[number % 2]},site {number // 4}\n" for number in range(8))
    write(tmp_path / "set", {f"images/{number}.jpg": str(number) for number in range(9)} | {"t.csv": f"id,x,y\n{rows}"})
    status, out, error = cli("prepare", "set", "--label-column", "x", "--out", "shards", "--dry-run", "--json")
    reading = json.loads(out)
    assert (status, reading["layout"], reading["task"], reading["classes"]) == (0, "csv", "classification", ["a", "b"])
    assert reading["splits"] == {"train": 7, "val": 1} and "images/8.jpg" in error and "8.jpg" in reading["warnings"][0]
    assert re.search(r"images/[1357].jpg \| b ", cli("prepare", "set", "--label-column", "x", "--dry-run")[1])
    assert cli("prepare", "set", "--label-column", "x")[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


def test_the_picture_shows_every_class_and_is_never_read_as_a_sample(cli, tmp_path):
    source = class_folders(tmp_path / "set", 8)
    assert json.loads(cli("prepare", source, "--out", source / "shards", "--json")[1])["task"] == "classification"
    sheet = np.asarray(Image.open(source / "shards/samples.png"), int)
    for colour in COLOURS.values():
        assert (np.abs(sheet - colour).max(-1) <= 30).sum() >= 8 * sample_picture.SIDE**2
    again = json.loads(cli("prepare", source, "--dry-run", "--layout", "unlabelled", "--json")[1])
    assert sum(again["splits"].values()) == 24


def test_the_picture_of_a_detection_set_has_its_boxes(cli, tmp_path):
    result = json.loads(cli("prepare", coco_layout(tmp_path / "coco", 2, 1), "--out", "shards", "--json")[1])
    sheet = np.asarray(Image.open(tmp_path / "shards/samples.png"))
    assert result["task"] == "detection" and (sheet == (255, 255, 0)).all(-1).sum() > 6 * 4 * 40


def test_control_characters_in_names_do_not_reach_the_terminal(cli, tmp_path):
    name = "\x1b]0;title\x07\x9b2J"
    write(
        class_folders(tmp_path / "set", 1, ["red", name]),
        {f"red/{name}.png": "broken", f"{name}.png": encoded(picture())},
    )
    for arguments in (["--dry-run"], ["--out", "shards"], ["--out", name, "--skip-unreadable"]):
        _, out, error = cli("prepare", "set", *arguments)
        assert r"\x1b]0;title\x07\x9b2J" in error and not {"\x1b", "\x07", "\x9b"} & set(out + error)


def test_the_help_names_every_layout(cli, capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    with pytest.raises(SystemExit):
        cli("prepare", "--help")
    line = next(line for line in capfd.readouterr().out.splitlines() if line.strip().startswith("--layout"))
    assert set(sources.layout_names()) <= set(line.replace(",", " ").split())


def test_each_codec_says_how_its_labels_are_shown():
    truth = {"width": 200, "height": 100, "objects": [{"label": 1, "box": [20, 20, 100, 50]}]}
    assert labels.OBJECT_LABELS.boxes(truth, ["a", "b"]) == [("b", (0.1, 0.2, 0.5, 0.5))]
    assert labels.CLASS_LABELS.caption(1, ["a", "b"]) == "b"
    assert (labels.LabelCodec().caption(0.5, []), labels.LabelCodec().boxes(0.5, [])) == ("0.5", [])


def test_prepare_prints_one_json_value(cli, photos):
    status, out, _ = cli("prepare", photos, "--out", "shards", "--json")
    result = json.loads(out)
    assert (status, result["classes"], result["skipped"]) == (0, ["blue", "green", "red"], 0)
    assert result["splits"] == {"train": 48, "test": 15}
