"""Write this release's sample of the stored formats, as tests/fixtures/VERSION.

    python tests/support/release_sample.py NEW_FOLDER

The commands run in NEW_FOLDER, and some of the files record its path. The samples so far were made in /elsewhere.
"""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from making import BIN, ROOT, class_folders, read_back
from masks import label_table, mask_folders
from PIL import Image
from shapes import coco_layout

import couplformer

FIXTURES = ROOT / "tests/fixtures"
TINY = ["model.name=couplformer_micro", "model.heads=1", "train.batch_size=4", "train.epochs=3", "train.lr=1e-2"]
CLASSIFIER = ["quickstart", *TINY, "model.dim=8", "model.depths=1", "data.image_size=8"]
KEPT = ["train.threshold=true", "train.keep_best=macro_f1", "train.ema=0.5", "model.offset_bias=1"]
SEGMENTER = ["segment", *TINY, "model.dim=4", "model.depths=[1,1]", "data.image_size=32", "segmentation.channels=16"]
DETECTOR = ["coco-small", "data.image_size=48", "model.dim=4", "model.heads=1", "detection.channels=4"]
CENTRES = ["detect", *TINY, "model.init=null", "model.dim=4", "model.depths=[1,1]", "detection.channels=16"]
VIT = ["model.name=test_vit", "model.embed_dim=8", "model.depth=2", "model.num_heads=1", "segmentation.channels=16"]
OWN_CODE = ["model.attention={class: method:NearAttention, reach: 1}", "train.loss=method:focal_loss"]
ONE_AGAINST_THE_REST = ["data.holdout=0.34", "train.negative_class=blue", "train.target_recall=1"]
# Runs on the frozen weights of `runs/run`
HEADS = {
    "few-shot": ["few-shot", "data.path=shards"],
    "frozen": ["finetune", "data.path=shards", "train.freeze_backbone=true", "train.batch_size=4", "train.epochs=3"],
}
SEARCH = {"search": "optuna", "samples": 2, "random_samples": 1, "asha": None, "report": {"speed_batch_size": 0}}
# MLflow's store, and pictures that nothing reads
LEFT_OUT = ("sources", "mlflow.db*", "mlartifacts", "review", "hardware.json", "*.png", "*.pdf", "*.svg", "*.tex", ".*")
LEFT_OUT += ("__pycache__", "report.html", "detections-*.json")


def command(*words):
    return json.loads(subprocess.check_output([BIN / "couplformer", *map(str, words), "--json"]))


def answers(folder):
    model, pixels = couplformer.load(folder), read_back(Path("shards"))
    images = np.stack([model.config.preprocessing(Image.fromarray(pixels[name][1])) for name in sorted(pixels)])
    logits = model(torch.from_numpy(images))
    return {"logits": logits.tolist(), "labels": model.config.decide(logits).tolist()}


def classifier():
    for split, count in (("train", 4), ("val", 2)):
        class_folders(Path("sources/colours") / split, count, ["blue", "red"], seed=count)
    command("prepare", "sources/colours", "--out", "shards")
    command("train", *CLASSIFIER, *KEPT, "model.merge=mean", "data.path=shards", "name=run")
    command("predict", "runs/run", "shards", "--out", "predictions.parquet")
    for name in ("flow.yaml", "study.yaml"):
        shutil.copy(FIXTURES / "0.1.0" / name, name)
    command("workflow", "flow.yaml")
    flow, study = (yaml.safe_load(Path(name).read_text()) for name in ("flow.yaml", "study.yaml"))
    Path("search.yaml").write_text(yaml.safe_dump(study | SEARCH | {"set": flow["set"] | {"ray.workers": 1}}))
    command("sweep", "search.yaml", "data.path=shards")
    pictures = {name: [label, int(pixels.sum())] for name, (label, pixels) in read_back(Path("shards")).items()}
    return {"pictures": pictures, "model": answers("runs/run/model"), "last": answers("runs/run/last")}


def heads():
    for name, recipe in HEADS.items():
        command("train", *recipe, "model.init=runs/run", "storage=heads", f"name={name}")
    return {name: answers(f"heads/{name}") for name in HEADS}


def deep_images(root):
    for number in range(8):
        folder = root / ("train" if number < 6 else "val") / str(number % 2)
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", np.random.default_rng(number).normal(number % 2, 1, (8, 8, 5)).astype("f"))
    return root


def three_colours(root):
    """Pairs of siblings, without a `val`."""
    class_folders(root, 6)
    rows = [
        f"{file.relative_to(root)},{file.parent.name},{file.parent.name}{int(file.stem) // 2}"
        for file in sorted(root.rglob("*.png"))
    ]
    (table := root / "labels.csv").write_text("\n".join(["image,label,patient_id", *rows]))
    return table


def other_kinds():
    """A set and a model for each kind of data with keys of its own, and the model's scores."""
    Path("sources/labels").mkdir()
    table = label_table(Path("sources/labels"))
    lines = table.read_text().splitlines()
    table.write_text("\n".join(lines[:9] + lines[-8:]))
    kinds = {
        "multilabel": (table, [*CLASSIFIER, "train.threshold=true"]),
        "segmentation": (
            mask_folders(Path("sources/masks"), (("train", 4), ("val", 2))),
            [*SEGMENTER, "model.init=null", "data.repeats=1"],
        ),
        "full-depth": (deep_images(Path("sources/deep")), CLASSIFIER),
        "detection": (coco_layout(Path("sources/shapes"), train=4, val=2), [*DETECTOR, "train.warmup_steps=4"]),
        "centres": ("sources/shapes", [*CENTRES, "detection.scale=1", "data.repeats=2", "train.warmup_steps=4"]),
        "vit": ("sources/masks", ["segment", "model.init=null", *VIT, "data.image_size=32", "data.repeats=1"]),
        "own-code": (three_colours(Path("sources/three")), [*CLASSIFIER, *OWN_CODE, *ONE_AGAINST_THE_REST]),
    }
    shutil.copy(ROOT / "examples/own_method/method.py", ".")
    scores = {}
    for name, (source, recipe) in kinds.items():
        command("prepare", source, "--out", f"{name}/shards")
        command("train", *recipe, f"data.path={name}/shards", "storage=sources/runs", f"name={name}")
        shutil.copytree(f"sources/runs/{name}/model", f"{name}/model")
        scores[name] = command("evaluate", f"{name}/model", "--data", f"{name}/shards", "--trust-code")
    Path("method.py").unlink()
    return scores


if __name__ == "__main__":
    work, sample = Path(sys.argv[1]), FIXTURES / couplformer.__version__
    if sample.exists():
        sys.exit(f"{sample} exists, and a release's sample is never rewritten")
    work.mkdir()
    with contextlib.chdir(work):
        Path("expected.json").write_text(json.dumps(classifier() | {"heads": heads(), "scores": other_kinds()}))
    shutil.copytree(work, sample, ignore=shutil.ignore_patterns(*LEFT_OUT))
