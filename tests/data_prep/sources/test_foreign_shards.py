"""WebDataset shards that another program wrote."""

import io
import json
import pickle
import tarfile

import numpy as np
import pytest
from layouts import write
from making import encoded, files_in, picture, read_back
from source_files import RunsCode, labels_of, tar_bytes

from data_prep.errors import DataError
from data_prep.preparation import PrepareOptions, prepare, preview


def foreign_shard(labels, extra=b""):
    members = {}
    for number, label in enumerate(labels):
        members |= {f"a.b/{number}.cls": b"%d" % label, f"a.b/{number}.png": encoded(picture(seed=number))}
        members[f"a.b/{number}.pkl"] = extra
    return tar_bytes(members)


@pytest.mark.parametrize(("labels", "is_sorted"), [([0, 3] * 10, False), ([0] * 10 + [3] * 10, True)])
def test_foreign_shards_are_indexed_where_they_lie(tmp_path, caplog, labels, is_sorted):
    shard = foreign_shard(labels, pickle.dumps(RunsCode(tmp_path / "ran")))
    source = write(tmp_path / "theirs", {"set-train-0.tar": shard, "set-validation-0.tar": foreign_shard([3])})
    manifest = prepare(source, tmp_path / "out")
    assert manifest.splits == {"train": 20, "val": 1} and manifest.classes == ["0", "1", "2", "3"]
    assert set(files_in(tmp_path / "out")) == {"index.parquet", "manifest.json"}
    label, pixels = read_back(tmp_path / "out")["set-train-0.tar:a.b/19.png"]
    assert label == "3" and np.array_equal(pixels, picture(seed=19))
    assert ("sorted by class" in caplog.text) == is_sorted and not (tmp_path / "ran").exists()
    prepare(source, tmp_path / "out", PrepareOptions(overwrite=True))
    assert (source / "set-train-0.tar").read_bytes() == shard


def test_a_foreign_shard_cut_at_a_header_is_named(tmp_path):
    shard = foreign_shard([0, 1, 0, 1])
    with tarfile.open(fileobj=io.BytesIO(shard)) as tar:
        cut = tar.getmember("a.b/2.cls").offset
    with pytest.raises(DataError, match="0.tar is damaged or truncated"):
        prepare(write(tmp_path / "theirs", {"0.tar": shard[:cut]}), tmp_path / "out")


def test_a_mask_beside_a_foreign_image_is_not_taken_for_it(tmp_path):
    members = {"0.cls": b"1", "0.mask.png": encoded(picture(seed=1)), "0.png": encoded(picture())}
    source = write(tmp_path / "theirs", {"0.tar": tar_bytes(members), "classes.txt": b"cat\ndog\n"})
    prepare(source / "0.tar", tmp_path / "out")
    assert labels_of(tmp_path / "out") == {"0.tar:0.png": "dog"}


def shard_of(suffix, labels):
    members = {}
    for number, label in enumerate(labels):
        members |= {
            f"{number}.png": encoded(picture(seed=number)),
            f"{number}.{suffix}": label.encode(),
        }
    return tar_bytes(members)


@pytest.mark.parametrize("source", ["theirs", "theirs/0.tar"])
@pytest.mark.parametrize(
    ("suffix", "labels", "expected"),
    [
        ("txt", ["1\n", "0\n"], ["1", "0"]),
        ("txt", ["hot dog", "café"], ["hot dog", "café"]),
        ("cls", ["dog", "cat"], ["dog", "cat"]),
        ("json", ['{"labels": [1]}', '{"labels": [0]}'], ["1", "0"]),
        ("json", ["1", "0"], ["1", "0"]),
        ("json", ['{"label": 1, "width": 9}', '{"label": "0"}'], ["1", "0"]),
        ("json", ['{"Class": "dog"}', '{"Class": ["cat"]}'], ["dog", "cat"]),
        ("json", ['{"class_id": 0, "class_name": "dog"}', '{"class_id": 1, "class_name": "cat"}'], ["dog", "cat"]),
    ],
)
def test_a_label_may_be_in_a_text_or_json_member(cli, tmp_path, source, suffix, labels, expected):
    write(tmp_path / "theirs", {"0.tar": shard_of(suffix, labels)})
    assert cli("prepare", source, "--out", "out")[0] == 0
    assert labels_of(tmp_path / "out") == {"0.tar:0.png": expected[0], "0.tar:1.png": expected[1]}


@pytest.mark.parametrize(
    ("suffix", "labels", "cause"),
    [
        ("txt", [f"a photo of {number} cats" for number in range(20)], "look like captions"),
        ("json", ['{"url": "x"}'], "0.json has no key such as 'label' or 'class', but only 'url'"),
        ("json", ['{"label": [1, 2]}'], "holds '[1, 2]', which is not the number or the name of one class"),
        ("cls", ["-1"], "0.cls holds '-1'"),
    ],
)
def test_a_member_without_a_class_is_refused_by_name(cli, tmp_path, suffix, labels, cause):
    other = [label.replace("cats", "dogs") for label in labels]
    write(tmp_path / "theirs", {"0.tar": shard_of(suffix, labels), "1.tar": shard_of(suffix, other)})
    status, _, error = cli("prepare", "theirs", "--dry-run")
    assert status == 2 and cause in error


def test_a_tar_of_boxes_or_of_class_folders_with_remarks_is_an_archive(tmp_path):
    remarks = {"ox/0.png": encoded(picture()), "ox/0.txt": b"ok", "cat/0.png": encoded(picture(seed=1))}
    write(tmp_path, {"boxes.tar": shard_of("txt", ["0 .5 .5 .2 .2"]), "folders.tar": tar_bytes(remarks)})
    named = {f"d/{n}.{suffix}": data for n in range(8) for suffix, data in (("png", b"x"), ("txt", b"ab"[n % 2 :]))}
    assert preview(write(tmp_path, {"shard.tar": tar_bytes(named)}) / "shard.tar").classes == ["ab", "b"]
    assert [preview(tmp_path / name).layout for name in ("boxes.tar", "folders.tar")] == ["yolo", "folders"]


def test_a_brace_pattern_names_shards(cli, tmp_path):
    names = ["train-00.tar", "train-01.tar", "train-02.tar", "val-00.tar", "val-01.tar", "{a,b}.tar"]
    write(tmp_path / "theirs", dict.fromkeys(names, shard_of("cls", "01")) | {"classes.txt": "cat\ndog"})

    def read(pattern):
        status, out, error = cli("prepare", f"theirs/{pattern}", "--out", "out", "--overwrite", "--json")
        return error if status else (json.loads(out)["classes"], json.loads(out)["splits"])

    assert read("{train,val}-{00..01}.tar") == (["cat", "dog"], {"train": 4, "val": 4})
    assert read("{a,b}.tar") == (["cat", "dog"], {"train": 2})
    assert "train-03.tar does not exist" in read("train-{00..03}.tar")
    assert "more than 1,000,000 shards" in read("train-{0..99999999999}.tar")
