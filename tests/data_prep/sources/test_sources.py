import gzip
import hashlib
import io
import json
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torchvision
from making import class_folders, encoded, files_in, picture, read_back
from servers import web_server

from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.files import cache_home
from data_prep.preparation import PrepareOptions, prepare
from data_prep.sources import idx

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
LABELS = [2, 0, 1, 2]
NAMES = ["zebra", "ant", "moth"]


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def tar_bytes(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def labels_of(out, split="all"):
    return {name: label for name, (label, _) in read_back(out, split).items()}


def cifar_files(hundred, protocol):
    batches = ["train", "test"] if hundred else [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    if protocol is None:
        records = b"".join(
            bytes([9] * hundred + [label]) + image.tobytes() for label, image in zip(LABELS, PIXELS, strict=True)
        )
        names = {"fine_label_names.txt" if hundred else "batches.meta.txt": "\n".join(NAMES).encode() + b"\n\n"}
        return names | {f"{name}.bin": records for name in batches}
    fine = b"fine_" if hundred else b""
    batch = pickle.dumps({b"data": PIXELS.reshape(4, -1), fine + b"labels": LABELS}, protocol)
    meta = pickle.dumps({fine + b"label_names": [name.encode() for name in NAMES]}, protocol)
    return {"meta" if hundred else "batches.meta": meta} | dict.fromkeys(batches, batch)


def cifar_archive(hundred=False, protocol=2):
    return tar_bytes({f"cifar/{name}": content for name, content in cifar_files(hundred, protocol).items()}, "w:gz")


@pytest.mark.parametrize("hundred", [False, True])
@pytest.mark.parametrize("protocol", [None, 2, 5])
def test_cifar_batches_as_a_folder_and_as_an_archive(tmp_path, hundred, protocol):
    manifest = prepare(write(tmp_path / "source", cifar_files(hundred, protocol)), tmp_path / "out")
    assert manifest.classes == NAMES and manifest.splits == {"train": 4 if hundred else 20, "test": 4}
    for name, (label, pixels) in read_back(tmp_path / "out").items():
        number = int(name[-2])
        assert label == NAMES[LABELS[number]] and np.array_equal(pixels, PIXELS[number].transpose(1, 2, 0))
    write(tmp_path, {"cifar.tar.gz": cifar_archive(hundred, protocol)})
    prepare(tmp_path / "cifar.tar.gz", tmp_path / "again")
    assert files_in(tmp_path / "again") == files_in(tmp_path / "out")


def test_a_cifar_batch_that_would_run_code_is_refused(tmp_path):
    files = cifar_files(False, 2) | {"data_batch_3": pickle.dumps(RunsCode(tmp_path / "ran"))}
    with pytest.raises(DataError, match="data_batch_3 is not a valid CIFAR file: it asks to run"):
        prepare(write(tmp_path / "source", files), tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_a_download_by_name_and_the_advice_when_offline(tmp_path, monkeypatch):
    archive, known = cifar_archive(), torchvision.datasets.CIFAR10
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(known, "tgz_md5", hashlib.md5(archive).hexdigest())
    monkeypatch.setattr(known, "url", "http://127.0.0.1:1/cifar-10-python.tar.gz")
    with pytest.raises(DataError, match=f"(?s){known.url}.*place it in {cache_home()}/downloads/cifar10"):
        prepare("cifar10", "out")
    with web_server(write(tmp_path / "site", {"c.tgz": archive})) as server:
        monkeypatch.setattr(known, "url", f"{server.url}/c.tgz")
        assert prepare("cifar10", "out").classes == NAMES
    assert prepare("cifar10", "offline").splits["test"] == 4


@pytest.mark.parametrize(("labels", "first_class"), [(idx.FASHION_STARTS["train"], "T-shirt/top"), (range(10), "0")])
def test_idx_files(tmp_path, labels, first_class):
    pixels = np.arange(10 * 4 * 5, dtype=np.uint8).reshape(10, 4, 5)
    images = bytes([0, 0, 8, 3]) + np.array(pixels.shape, ">u4").tobytes() + pixels.tobytes()
    numbers = bytes([0, 0, 8, 1, 0, 0, 0, 10, *labels])
    files = {"train-images-idx3-ubyte.gz": gzip.compress(images), "train-labels-idx1-ubyte.gz": gzip.compress(numbers)}
    source = write(tmp_path / "set/raw", files | {"t10k-images.idx3-ubyte": images, "t10k-labels.idx1-ubyte": numbers})
    manifest = prepare(tmp_path / "set", tmp_path / "out")
    label, stored = read_back(tmp_path / "out")["test[3]"]
    assert manifest.classes[0] == first_class and manifest.splits == {"train": 10, "test": 10}
    assert label == manifest.classes[labels[3]] and np.array_equal(stored[..., 1], pixels[3])
    (source / "t10k-images.idx3-ubyte").write_bytes(images[:-1])
    with pytest.raises(DataError, match="t10k-images.idx3-ubyte is truncated"):
        prepare(source, tmp_path / "cut")


def test_imagenets_layouts_give_the_same_set_in_sorted_wnid_order(tmp_path):
    wnids, truth = ["n03000000", "n01000000", "n02000000"], [1, 3, 2, 1]  # the devkit's own order
    train = {w: {f"{w}_{n}.JPEG": encoded(picture(seed=[int(w[1:]), n]), "JPEG") for n in range(2)} for w in wnids}
    val = {f"ILSVRC2012_val_{n + 1:08d}": encoded(picture(seed=n), "JPEG") for n in range(4)}
    val_wnids = {name: wnids[number - 1] for name, number in zip(val, truth, strict=True)}
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": np.array(list(enumerate(wnids, 1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])})
    devkit = {
        "meta.mat": meta.getvalue(),
        "ILSVRC2012_validation_ground_truth.txt": "\n".join(map(str, truth)).encode(),
    }
    folders = {f"train/{w}/{name}": content for w in wnids for name, content in train[w].items()}
    flat = {f"ILSVRC/Data/CLS-LOC/{n}": c for n, c in (folders | {f"val/{n}.JPEG": c for n, c in val.items()}).items()}
    solution = "ImageId,PredictionString\n" + "".join(f"{name},{w} 1 2 3 4\n" for name, w in val_wnids.items())
    layouts = {
        "folders": folders | {f"val/{val_wnids[name]}/{name}.JPEG": content for name, content in val.items()},
        "kaggle": flat | {"LOC_val_solution.csv": solution.encode()},
        "xml": flat
        | {f"ILSVRC/Annotations/CLS-LOC/val/{n}.xml": f"<name>{w}</name>".encode() for n, w in val_wnids.items()},
        "half": {f"train/{w}.tar": tar_bytes(train[w]) for w in wnids}
        | {"ILSVRC2012_img_val.tar": tar_bytes({f"{name}.JPEG": content for name, content in val.items()})}
        | {"LOC_val_solution.csv": solution.encode()},
        "official": {
            "ILSVRC2012_img_train.tar": tar_bytes({f"{w}.tar": tar_bytes(train[w]) for w in wnids}),
            "ILSVRC2012_img_val.tar": tar_bytes({f"{name}.JPEG": content for name, content in val.items()}),
            "ILSVRC2012_devkit_t12.tar.gz": tar_bytes(
                {f"ILSVRC2012_devkit_t12/data/{n}": c for n, c in devkit.items()}, "w:gz"
            ),
        },
    }
    found = []
    for name, files in layouts.items():
        assert prepare(write(tmp_path / name, files), tmp_path / f"{name}-out").classes == sorted(wnids)
        rows = PreparedSet(tmp_path / f"{name}-out").index.to_pylist()
        found.append({(row["source"].split("/")[-1], row["split"], row["label"], row["crc32"]) for row in rows})
    assert len(found[0]) == 10 and all(rows == found[0] for rows in found)

    (tmp_path / "official/ILSVRC2012_devkit_t12.tar.gz").unlink()
    with pytest.raises(DataError, match="place ILSVRC2012_devkit_t12.tar.gz"):
        prepare(tmp_path / "official", tmp_path / "unlabelled")


def test_tiny_imagenet_takes_validation_labels_from_its_text_file(tmp_path, caplog):
    names = ["train/n02/images/a", "train/n01/images/b", "val/images/val_0", "val/images/val_1", "test/images/test_0"]
    files = {f"{name}.JPEG": encoded(picture(), "JPEG") for name in names} | {"train/n01/n01_boxes.txt": b""}
    files["val/val_annotations.txt"] = b"val_0.JPEG\tn02\t0\t0\t9\t9\nval_1.JPEG\tn01\t0\t0\t9\t9\n"
    archive = shutil.make_archive(tmp_path / "tiny", "zip", write(tmp_path / "top/tiny-imagenet-200", files).parent)
    assert prepare(archive, tmp_path / "out").splits == {"train": 2, "val": 2}
    assert labels_of(tmp_path / "out", "val") == {"val/images/val_0.JPEG": "n02", "val/images/val_1.JPEG": "n01"}
    assert "Left out 1 image" in caplog.text


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_a_class_missing_from_one_split_does_not_shift_the_labels(tmp_path, val):
    class_folders(tmp_path / "source/Train", 2)
    class_folders(tmp_path / "source" / val, 1, classes=["red"])
    class_folders(tmp_path / "source/TEST", 1, classes=["green", "red"])
    assert prepare(tmp_path / "source", tmp_path / "out").splits == {"train": 6, "val": 1, "test": 2}
    assert PreparedSet(tmp_path / "out").split("val").label.tolist() == [2]


def test_folders_without_splits_get_a_seeded_stratified_holdout(tmp_path):
    source, held = class_folders(tmp_path / "source", 20, classes=["control", "test"]), []
    for number, seed in enumerate((0, 0, 1)):
        prepare(source, tmp_path / str(number), PrepareOptions(seed=seed))
        held.append(labels_of(tmp_path / str(number), "val"))
    assert sorted(held[0].values()) == ["control"] * 2 + ["test"] * 2 and held[0] == held[1] != held[2]


def test_the_layout_option_overrides_detection(tmp_path, caplog):
    source = write(class_folders(tmp_path / "source", 1), {"labels.csv": b"path,label\nred/0.png,a\nblue/0.png,b\n"})
    assert prepare(source, tmp_path / "one").classes == ["blue", "green", "red"] and "labels.csv" in caplog.text
    assert prepare(source, tmp_path / "two", PrepareOptions(layout="csv")).classes == ["a", "b"]
    with pytest.raises(DataError, match="holds no CIFAR batches"):
        prepare(source, tmp_path / "three", PrepareOptions(layout="cifar"))


def test_hugging_face_parquet(tmp_path):
    features = {"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}}
    (tmp_path / "set/data").mkdir(parents=True)
    for split, labels in {"train": LABELS, "validation": [2, 2, 0, 0], "test": [-1] * 4}.items():
        images = [{"bytes": encoded(picture(seed=number)), "path": None} for number in range(4)]
        table = pa.table({"img": images, "label": labels}, metadata={"huggingface": json.dumps(features)})
        pq.write_table(table, tmp_path / f"set/data/{split}-00000-of-00001.parquet", row_group_size=3)
    manifest = prepare(tmp_path / "set", tmp_path / "out")
    assert manifest.classes == NAMES and manifest.splits == {"train": 4, "val": 4}
    label, pixels = read_back(tmp_path / "out")["data/train-00000-of-00001.parquet[3]"]
    assert label == "moth" and np.array_equal(pixels, picture(seed=3))
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "words.parquet")
    with pytest.raises(DataError, match="needs a column of image bytes.*it has text"):
        prepare(tmp_path / "words.parquet", tmp_path / "words")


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


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize(
    "name", ["../../../../escaped.png", "a\\..\\..\\..\\..\\..\\escaped.png", "{root}/escaped.png"]
)
def test_an_archive_member_never_lands_outside_its_folder(tmp_path, kind, name):
    archive, name = tmp_path / f"set.{kind}", name.format(root=tmp_path)
    archive.write_bytes(tar_bytes({name: b"x"}))
    if kind == "zip":
        with zipfile.ZipFile(archive, "w") as opened:
            opened.writestr(name, b"x")
    with pytest.raises(DataError, match="points outside its folder"):
        prepare(archive, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [archive]


def test_links_bombs_and_cut_archives_are_refused(tmp_path):
    link, bomb = tarfile.TarInfo("red"), tarfile.TarInfo("red/huge.png")
    link.type, link.linkname, bomb.size = tarfile.SYMTYPE, str(tmp_path), 1 << 32
    whole = tar_bytes({f"red/{number}.png": encoded(picture(seed=number)) for number in range(9)}, "w:gz")
    cases = {"holds a link": link.tobuf(), "expands to more than": bomb.tobuf()}
    archives = {message: gzip.compress(header + bytes(10240)) for message, header in cases.items()}
    for message, content in (archives | {"damaged or truncated": whole[:-2000]}).items():
        with pytest.raises(DataError, match=message):
            prepare(write(tmp_path, {"set.tgz": content}) / "set.tgz", tmp_path / "out")


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("x/train", "x/test")],
)
def test_splits_under_other_names_never_become_the_classes(tmp_path, train, test):
    class_folders(tmp_path / "source" / train, 2)
    class_folders(tmp_path / "source" / test, 1)
    write(tmp_path / "source", {"meta/notes.txt": b"", f"{train}/red/manifest.json": b"{}"})
    manifest = prepare(tmp_path / "source", tmp_path / "out")
    assert manifest.classes == ["blue", "green", "red"] and manifest.splits == {"train": 6, "test": 3}


def test_classes_that_only_sound_like_splits_and_splits_without_classes(tmp_path):
    classes = ["bullet train", "goods train"]
    assert prepare(class_folders(tmp_path / "trains", 1, classes), tmp_path / "out").classes == classes
    with pytest.raises(DataError, match="splits but no class folders"):
        prepare(class_folders(tmp_path / "flat", 1, ["train_images", "test_images"]), tmp_path / "none")


def test_a_mask_beside_a_foreign_image_is_not_taken_for_it(tmp_path):
    members = {"0.cls": b"1", "0.mask.png": encoded(picture(seed=1)), "0.png": encoded(picture())}
    source = write(tmp_path / "theirs", {"0.tar": tar_bytes(members), "classes.txt": b"cat\ndog\n"})
    prepare(source / "0.tar", tmp_path / "out")
    assert labels_of(tmp_path / "out") == {"0.tar:0.png": "dog"}


@pytest.mark.parametrize(("labels", "classes"), [([True, False], ["False", "True"]), ([-1, 1], ["-1", "1"])])
def test_parquet_labels_that_are_not_class_numbers(tmp_path, labels, classes):
    pq.write_table(pa.table({"image": [encoded(picture())] * 2, "label": labels}), tmp_path / "set.parquet")
    assert prepare(tmp_path / "set.parquet", tmp_path / "out").classes == classes
