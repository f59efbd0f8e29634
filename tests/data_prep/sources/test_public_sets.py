"""CIFAR, MNIST, ImageNet and Tiny-ImageNet, as their authors publish them."""

import gzip
import hashlib
import io
import pickle
import shutil

import numpy as np
import pytest
import scipy.io
import torchvision
from layouts import write
from making import encoded, files_in, picture, read_back
from servers import web_server
from source_files import RunsCode, labels_of, tar_bytes

from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.files import cache_home
from data_prep.preparation import prepare
from data_prep.sources import idx

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
LABELS = [2, 0, 1, 2]
NAMES = ["zebra", "ant", "moth"]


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
