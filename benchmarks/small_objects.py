"""Does `detect` find small objects in a large image? It learns from made-up images, and searches a new one.

    python benchmarks/small_objects.py FOLDER [--train-size WIDTH HEIGHT] [--images N] [key=value ...]
    python benchmarks/small_objects.py FOLDER --data SOURCE [key=value ...]

The objects are spots and crosses of 16 to 28 pixels, among lines, boxes, rings and larger and smaller discs of the same
colours. With `--data`, it trains on a real set instead and scores its `test` split. The commands are those of a user.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

LARGE = (4000, 3000)
CLASSES = ("spot", "cross")
PIXELS_PER_OBJECT = 80_000
PIXELS_PER_CLUTTER = 3000
SQUARE = 40  # each object has a square of its own


def scene(size: tuple[int, int], seed: int) -> tuple[Image.Image, list[tuple[int, int, int, int]]]:
    """Return an image, and each object's class, left, top and side."""
    random = np.random.default_rng(seed)
    width, height = size
    clouds = random.integers(90, 200, (height // 64 + 2, width // 64 + 2, 3), np.uint8)
    image = Image.fromarray(clouds).resize(size, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)

    def colour() -> tuple[int, ...]:
        return tuple(random.integers(0, 110, 3).tolist())

    for _ in range(width * height // PIXELS_PER_CLUTTER):
        x, y, across, down, kind = random.integers([0, 0, 8, 8, 0], [width, height, 70, 70, 5]).tolist()
        if kind == 0:
            pen.line([x, y, x + 2 * across - 70, y + 2 * down], colour(), int(random.integers(1, 6)))
        elif kind == 1:
            pen.rectangle([x, y, x + across, y + down], colour())
        elif kind == 2:
            pen.ellipse([x, y, x + across, y + across], outline=colour(), width=2)
        else:
            side = int(random.integers(3, 9) if kind == 3 else random.integers(48, 70))
            pen.ellipse([x, y, x + side, y + side], colour())
    objects = []
    columns, rows = width // SQUARE, height // SQUARE
    for square in random.choice(columns * rows, max(2, width * height // PIXELS_PER_OBJECT), replace=False).tolist():
        label, side = random.integers([0, 16], [2, 29]).tolist()
        x, y = (SQUARE * place + int(random.integers(SQUARE - side)) for place in divmod(square, columns)[::-1])
        # A pale rim keeps a dark object visible on dark clutter.
        shape: dict[str, Any] = {"fill": colour(), "outline": (170, 170, 170)}
        if label == 0:
            pen.ellipse([x, y, x + side - 1, y + side - 1], **shape)
        else:
            thirds = [(1, 0), (2, 0), (2, 1), (3, 1), (3, 2), (2, 2), (2, 3), (1, 3), (1, 2), (0, 2), (0, 1), (1, 1)]
            pen.polygon([(x + a * (side - 1) / 3, y + b * (side - 1) / 3) for a, b in thirds], **shape)
        objects.append((label, x, y, side))
    grain = Image.fromarray(random.integers(0, 256, (height, width), np.uint8)).convert("RGB")
    return Image.blend(image.filter(ImageFilter.BoxBlur(0.5)), grain, 0.1), objects


def write_yolo(folder: Path, size: tuple[int, int], images: int) -> None:
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    width, height = size
    for number in range(images):
        image, objects = scene(size, 1 + number)
        image.save(folder / f"images/{number}.jpg", quality=90)
        lines = (
            f"{label} {(x + side / 2) / width} {(y + side / 2) / height} {side / width} {side / height}\n"
            for label, x, y, side in objects
        )
        (folder / f"labels/{number}.txt").write_text("".join(lines))


def command(*words: object) -> Any:
    """Run a command, print its CPU time and its largest process's memory, and return its JSON."""
    line = [str(Path(sys.executable).with_name("couplformer")), *map(str, words), "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words[0]} failed")
    print(f"{words[0]}: {used.ru_utime + used.ru_stime:.0f} CPU seconds, {used.ru_maxrss / 1024:.0f} MiB", flush=True)
    return json.loads(output)


def tally(objects: list[tuple[int, int, int, int]], found: list[dict[str, Any]]) -> str:
    """An object is found by a box of its class at an IoU of 0.5, and twice if another box of it lies mostly on it."""
    true = np.array([[x, y, x + side, y + side] for _, x, y, side in objects], float)[:, None]
    boxes = np.reshape([one["box"] for one in found], (-1, 4))
    boxes[:, 2:] += boxes[:, :2]
    shared = (np.minimum(true[..., 2:], boxes[:, 2:]) - np.maximum(true[..., :2], boxes[:, :2])).clip(0).prod(2)
    true_areas, areas = ((some[..., 2:] - some[..., :2]).prod(-1) for some in (true, boxes))
    agree = np.array([[CLASSES[label] == one["label"] for one in found] for label, *_ in objects], bool)
    hits = agree & (shared >= 0.5 * (true_areas + areas - shared))
    twice = np.sum((shared > 0.5 * areas).sum(1) > 1)
    return f"found {hits.any(1).sum()} of {len(objects)}, {twice} twice, and {np.sum(~hits.any(0))} false alarms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train-size", type=int, nargs=2, default=LARGE)
    parser.add_argument("--images", type=int, default=5)
    parser.add_argument("--data", help="a real set with a test split")
    options, overrides = parser.parse_known_args()
    folder = options.folder
    if not options.data:
        write_yolo(folder / "source", tuple(options.train_size), options.images)
    source = options.data or folder / "source"
    result = command("train", "detect", f"data.path={source}", f"storage={folder}", "name=run", *overrides)
    print(f"{result['steps']} steps; on val, AP50 {result['box_ap50']:.3f} and AP {result['box_ap']:.3f}")
    if options.data:
        scores = command("evaluate", folder / "run", "--data", source, "--split", "test")
        print(f"on {scores['count']} test images, AP50 {scores['box_ap50']:.3f} and AP {scores['box_ap']:.3f}")
        return
    image, objects = scene(LARGE, 0)
    image.save(folder / "new.jpg", quality=90)
    [row] = command("predict", folder / "run", folder / "new.jpg", "--draw", folder / "drawn", "--overwrite")
    print(tally(objects, row["objects"]))


if __name__ == "__main__":
    main()
