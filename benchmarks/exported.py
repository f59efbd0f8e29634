"""A file of `export --pixels` against `Predictor`, on real images.

python benchmarks/exported.py runs/my-run model.onnx photos/*.jpg --sizes 1x1 7x301 4000x3000

The images are decoded as the manual's programs decode them. The first is also resized to each of the sizes.
"""

import argparse
import time
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

from couplformer import Predictor


def pixels_of(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def compared(outputs: list[Any], answer: Any, task: str) -> tuple[Any, ...]:
    """Count the labels, pixels or objects, and those that differ. Give the largest difference of a score and a box."""
    if task == "classification":
        scores = np.sort(outputs[2])[::-1][: len(answer.top)]
        return 1, int(outputs[0] != answer.label), np.abs(scores - [one.score for one in answer.top]).max(), 0
    if task == "multilabel":
        return 1, int(outputs[0].tolist() != answer.labels), np.abs(outputs[1] - list(answer.scores.values())).max(), 0
    if task == "segmentation":
        differing = np.count_nonzero(outputs[0] != answer.mask)
        return answer.mask.size, differing, np.abs(outputs[1] - answer.confidence).max(), 0
    labels, scores, boxes = outputs[:3]
    pairs = []
    for one in answer.objects:
        distances = np.where(labels == one.label, np.abs(boxes - one.box).max(1), np.inf)
        if distances.min(initial=np.inf) < 1:
            pairs.append((abs(scores[distances.argmin()] - one.score), distances.min()))
    unpaired = len(labels) + len(answer.objects) - 2 * len(pairs)
    return len(answer.objects), unpaired, *np.max([(0, 0), *pairs], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--sizes", nargs="*", default=[])
    arguments = parser.parse_args()
    predictor = Predictor(arguments.model, device="cpu")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(arguments.file, options)

    first = Image.open(arguments.images[0])
    images = [*arguments.images, *(first.resize(list(map(int, size.split("x")))) for size in arguments.sizes)]
    rows, seconds = [], np.zeros(2)
    for image in images:
        start = time.process_time()
        outputs = session.run(None, {"pixels": pixels_of(Image.open(image) if isinstance(image, str) else image)})
        middle = time.process_time()
        answer = predictor(image)
        seconds += middle - start, time.process_time() - middle
        rows.append(compared(outputs, answer, predictor.config.task))
    count, differing = np.sum(rows, axis=0)[:2]
    score, box = np.max(rows, axis=0)[2:]
    print(f"{len(images)} images: {differing:.0f} of {count:.0f} differ; scores within {score:.1e}, boxes {box:.3f}")
    print(f"CPU seconds: {seconds[0]:.1f} for the file, {seconds[1]:.1f} for Predictor")


if __name__ == "__main__":
    main()
