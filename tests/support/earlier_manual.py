"""The program that the manual of 0.2.0 gave for a classifier's ONNX file, which must keep working."""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
classes = json.loads(metadata["classes"])
preprocessing = json.loads(metadata["preprocessing"])
image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")

# Choose the image's new size, and its place in a frame of the model's size.
height, width = preprocessing["size"]
if preprocessing["fit"] == "pad":  # keep the aspect ratio, and fit inside the frame
    scale = min(height / image.height, width / image.width)
    new_height = max(1, round(image.height * scale))
    new_width = max(1, round(image.width * scale))
    corner = ((width - new_width) // 2, (height - new_height) // 2)
else:
    least_height = int(height / preprocessing["crop_pct"])
    least_width = int(width / preprocessing["crop_pct"])
    new_height, new_width = least_height, least_width
    if preprocessing["fit"] == "crop":  # keep the aspect ratio, and cover the frame
        new_height = max(least_height, least_width * image.height // image.width)
        new_width = max(least_width, least_height * image.width // image.height)
    corner = (-round((new_width - width) / 2), -round((new_height - height) / 2))

is_grey = len(preprocessing["mean"]) == 1
mean_colour = preprocessing["mean"] * 3 if is_grey else preprocessing["mean"]
frame = Image.new("RGB", (width, height), tuple(round(255 * mean) for mean in mean_colour))
resampling = Image.Resampling[preprocessing["interpolation"].upper()]
frame.paste(image.resize((new_width, new_height), resampling), corner)

pixels = np.asarray(frame) / 255
if is_grey:
    pixels = pixels @ [[0.299], [0.587], [0.114]]
pixels = (pixels - preprocessing["mean"]) / preprocessing["std"]
batch = pixels.transpose(2, 0, 1)[None].astype(np.float32)

[logits], [label] = session.run(None, {"images": batch})
score = 1 / np.exp(logits - logits[label]).sum()  # the label's softmax probability
print(classes[label], score)
