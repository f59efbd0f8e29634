"""A head on frozen features: `few-shot` against timm and scikit-learn, and the backbones against each other.

    python benchmarks/few_shot.py peer DATA --groups tiles-groups.csv --work DIR
    python benchmarks/few_shot.py starts DATA --groups tiles-groups.csv --work DIR

DATA holds `cifar10`, `cifar100-sample` and `imagenette` as SPLIT/CLASS/IMAGE, and the magnetic `tiles`. The groups'
columns are `path`, `label` and `group`; only the tiles that it lists are used. DIR keeps the features between calls.
"""

import argparse
import csv
import functools
import hashlib
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from PIL import Image

import couplformer
from couplformer.pretrained import describe, load_pretrained
from couplformer.tasks.classification import Classification
from couplformer.training import linear_head
from data_prep.holdout import fitting_folds, numbered
from pipelines.runtime.console.tables import markdown

DINO = "vit_small_patch14_dinov2.lvd142m"
STARTS = ("resnet18.a1_in1k", "couplformer_tiny.swin_in1k", "convnext_tiny.fb_in22k_ft_in1k", DINO)
SHOTS = {"cifar10": (1, 5, 25)}
SIZE = 224


class Photo(NamedTuple):
    file: Path
    label: str
    group: str


def photos_of(name: str, options: argparse.Namespace, seed: int) -> list[Photo]:
    root = options.data / name
    if name == "tiles":
        return [Photo(root / row["path"], row["label"], row["group"]) for row in csv.DictReader(options.groups.open())]
    classes = sorted(folder.name for folder in (root / "train").iterdir())
    if name == "cifar100-sample":  # the defaults were chosen on the other half
        classes = np.random.default_rng(0).permutation(classes[:50])[10 * seed :][:10].tolist()
    pattern, most = {"cifar10": ("test", 45), "imagenette": ("val", 25)}.get(name, ("*", 12))
    return [
        Photo(file, label, str(file)) for label in classes for file in sorted(root.glob(f"{pattern}/{label}/*"))[:most]
    ]


def drawn(photos: list[Photo], shots: int, seed: int) -> tuple[list[Photo], list[Photo]]:
    """Draw training images. The test images are all those of other groups, and each class keeps two groups for them."""
    random = np.random.default_rng(seed)
    train = []
    for label in sorted({photo.label for photo in photos}):
        own = [photo for photo in photos if photo.label == label]
        groups = random.permutation(sorted({photo.group for photo in own}))
        allowed = [photo for photo in own if photo.group in groups[: min(shots, len(groups) - 2)]]
        train += [allowed[place] for place in random.permutation(len(allowed))[:shots]]
    used = {photo.group for photo in train}
    return train, [photo for photo in photos if photo.group not in used]


@functools.cache
def backbone(name: str) -> Any:
    return couplformer.optimize_for_inference(load_pretrained(name))


@torch.no_grad()
def embed(model: Any, images: torch.Tensor) -> torch.Tensor:
    return model.forward_head(model.forward_features(images), pre_logits=True)


def features(name: str, photos: list[Photo], transform: Callable[[Image.Image], Any], work: Path) -> torch.Tensor:
    """Embed the photographs. Equal inputs share their features, whichever transform made them."""
    rows = []
    for photo in photos:
        pixels = np.asarray(transform(Image.open(photo.file).convert("RGB")))
        file = work / name / f"{hashlib.sha256(pixels.tobytes()).hexdigest()}.npy"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, embed(backbone(name), torch.from_numpy(pixels)[None])[0].numpy())
        rows.append(np.load(file))
    return torch.from_numpy(np.stack(rows))


def labels_of(photos: list[Photo]) -> torch.Tensor:
    return torch.from_numpy(np.unique([photo.label for photo in photos], return_inverse=True)[1])


def top1(logits: torch.Tensor, labels: torch.Tensor) -> float:
    return 100 * float((logits.argmax(1) == labels).float().mean())


def timed(*words: object) -> tuple[float, str]:
    """Run a Python program. Return the CPU seconds of all its processes, and its output."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output([sys.executable, *map(str, words)], text=True, stderr=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def against_peer(name: str, seed: int, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """Run both programs, ours in a new storage, and score their heads on the same test images."""
    train, test = drawn(photos_of(name, options, seed), 5, seed)
    for photo in train:
        (scratch / "photos" / photo.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo.file, scratch / "photos" / photo.label)
    here = Path(__file__).parent
    words = "few-shot", f"data.path={scratch / 'photos'}", f"storage={scratch / 'runs'}", "--json"
    seconds, output = timed(here.parent / "pipelines/train.py", *words)
    peers_seconds, _ = timed(here / "few_shot_peer.py", scratch / "photos", scratch / "peer.npz")

    result = json.loads(output)
    model: Any = couplformer.load(result["model"])
    ours = features(DINO, test, model.config.preprocessing, options.work)
    first = torch.from_numpy(model.config.preprocessing(Image.open(test[0].file).convert("RGB")))
    torch.testing.assert_close(embed(model, first[None]), ours[:1], rtol=0, atol=1e-3)  # so the cache stands for it
    config = timm.data.resolve_data_config({"input_size": (3, SIZE, SIZE)}, timm.get_pretrained_cfg(DINO).to_dict())
    theirs = features(DINO, test, timm.data.create_transform(**config), options.work).numpy()
    peer = np.load(scratch / "peer.npz")
    return {
        "set": name,
        "draw": seed,
        "test images": len(test),
        "top-1": round(top1(model.get_classifier()(ours), labels_of(test)), 1),
        "peer's": round(top1(torch.from_numpy(theirs @ peer["weight"].T + peer["bias"]), labels_of(test)), 1),
        "cross-validated": "{:.0f} [{:.0f}, {:.0f}]".format(result["top1"], *result["intervals"]["top1"]),
        "CPU s": round(seconds, 1),
        "peer's CPU s": round(peers_seconds, 1),
        "MB": round(int(subprocess.check_output(["du", "-sb", scratch / "runs"]).split()[0]) / 1e6),
    }


def of_start(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Average a backbone's test scores over draws. Beside each is the score that cross-validation gave."""
    preprocessing = replace(describe(name).preprocessing, size=(SIZE, SIZE), fit="pad", crop_pct=1.0)
    row: dict[str, Any] = {"model.init": name}
    for set_name, all_shots in SHOTS.items():
        photos = photos_of(set_name, options, 0)
        inputs, labels = features(name, photos, preprocessing, options.work), labels_of(photos)
        layer = torch.nn.Linear(inputs.shape[1], len(labels.unique()))
        for shots in all_shots:
            scores = []
            for seed in range(options.draws):
                train, test = ([photos.index(photo) for photo in part] for part in drawn(photos, shots, seed))
                counts = labels[train].bincount()
                task = Classification(layer, preprocessing, class_weights=(counts.float().mean() / counts).tolist())
                folds = fitting_folds(labels[train].numpy(), numbered([photos[one].group for one in train]), 0)
                fit = linear_head.fit(task, layer, inputs[train], labels[train], folds)
                is_held = torch.from_numpy(folds >= 0)
                held_out = top1(fit.held_out_logits[is_held], fit.labels[is_held])
                scores.append((top1(layer(inputs[test]), labels[test]), held_out))
            row[f"{set_name}, {shots}"] = "{:.1f} ({:.1f})".format(*np.mean(scores, 0))
    seconds = []
    for _ in range(3):
        started = time.process_time()
        embed(backbone(name), torch.ones(4, 3, SIZE, SIZE))
        seconds.append(time.process_time() - started)
    return row | {"CPU ms an image": round(1000 * min(seconds) / 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=("peer", "starts"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--groups", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=3)
    options = parser.parse_args()
    if options.study == "starts":
        return print(markdown([of_start(name, options) for name in STARTS]))
    rows = []
    for name in ("cifar100-sample", "imagenette", "tiles"):
        for seed in range(options.draws):
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(against_peer(name, seed, options, Path(scratch)))
            print(rows[-1], file=sys.stderr)
    print(markdown(rows))


if __name__ == "__main__":
    main()
