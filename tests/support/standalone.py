"""Run ONNX files as their users do: with ONNX Runtime, NumPy and Pillow, and nothing of this project.

python -I standalone.py MODEL.onnx OUT.npz IMAGE ...
The images must already have the model's size, unless it is a segmenter.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image

sys.modules.update(dict.fromkeys(["couplformer", "data_prep", "pipelines", "torch"]))  # importing one now fails
model, out, *files = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
answers = []
for file in files:
    if "depth" in steps:
        black, white = steps["pixel_range"]
        pixels = (np.load(file) - black) / (white - black)
    else:
        pixels = np.asarray(Image.open(file).convert("RGB")) / 255
    images = ((pixels - steps["mean"]) / steps["std"]).transpose(2, 0, 1)[None].astype(np.float32)
    answers.append(session.run(None, {"images": images})[1][0])
np.savez(out, *answers)
