"""Small data sets, recipes and runs for the tests."""

import io
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
COLOURS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}
SMALL = [
    "data.image_size=16",
    "model.dim=16",
    "model.depths=2",
    "train.batch_size=8",
    "train.epochs=2",
    "train.lr=5e-3",
]


def picture(colour=(128, 128, 128), size=(16, 16), seed=0):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def class_folders(root, per_class=4, classes=COLOURS, seed=0):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            picture(COLOURS.get(name, (99, 99, 99)), seed=[seed, label, number]).save(root / name / f"{number}.png")
    return root


def small_recipe(data, storage, *overrides):
    from pipelines.runtime.config.loading import load_recipe

    return load_recipe("quickstart", [f"data.path={data}", f"storage={storage}", "name=run", *SMALL, *overrides])


def train_here(recipe):
    """The whole run, MLflow included, with its one worker in this process."""
    import torch

    from pipelines.runtime.training.driver import run_training
    from pipelines.runtime.training.worker import train_worker

    torch.set_num_threads(1)
    return run_training(recipe, lambda plan, step: train_worker(plan, step, "cpu", 1))


def weights(run, part="model"):
    from safetensors.torch import load_file

    return load_file(run / part / "model.safetensors")


def read_back(folder, split="all"):
    """Each sample's source name -> (class name, pixels)."""
    from data_prep.dataset import PreparedSet
    from data_prep.images import decode
    from data_prep.reader import ShardReader

    data = PreparedSet(folder)
    samples = data.split(split)
    stored = ShardReader(samples).read(range(len(samples)))
    rows = zip(samples.source.to_pylist(), samples.label, stored, strict=True)
    return {name: (data.manifest.classes[label], np.asarray(decode(image))) for name, label, image in rows}


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def answers_of_onnx(model, files):
    """Each file's second output, from a process that cannot import this project."""
    out = model.with_suffix(".npz")
    subprocess.run([sys.executable, "-I", ROOT / "tests/support/standalone.py", model, out, *files], check=True)
    return list(np.load(out).values())


def without_the_project(code, *arguments, cwd):
    """Runs `code` with the libraries but not this project: `-S` skips the hook of an editable install."""
    start = (
        f"import sys, importlib.util; sys.path.append({sysconfig.get_path('purelib')!r});"
        "assert not any(map(importlib.util.find_spec, ['couplformer', 'data_prep', 'pipelines']))\n"
    )
    command = [sys.executable, "-IS", "-c", start + code, *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, text=True)


def served(run):
    """The run's model, behind the class that MLflow's loader returns."""
    from pipelines.runtime.tracking import serving

    return serving._load_pyfunc(str(run / "model"))


def shot(scene, number=0, side=32):
    """One of many photographs of a scene, each with its own exposure and noise."""
    layout = np.random.default_rng([7, scene]).integers(30, 200, (12, 12, 3), dtype=np.uint8)
    pixels = np.asarray(Image.fromarray(layout).resize((side, side), Image.Resampling.BICUBIC))
    random = np.random.default_rng([scene, number])
    exposed = pixels * random.uniform(0.8, 1.2) + random.normal(0, 2, pixels.shape)
    return Image.fromarray(exposed.clip(0, 255).astype(np.uint8))


def bursts(root, scenes, shots, prefix="shot"):
    """Class folders of several shots of each scene. A scene's class has nothing to do with what it shows."""
    for scene in scenes:
        (folder := root / "abcd"[scene % 4]).mkdir(parents=True, exist_ok=True)
        for number in shots:
            shot(scene, number).save(folder / f"scene{scene}-{prefix}{number}.png")
    return root
