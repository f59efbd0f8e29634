"""A small model of each kind, with new weights."""

import dataclasses

import torch

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, build, model_files

CLASSES = ["a", "b", "c"]
SMALL = {"dim": 16, "depths": [1, 1], "heads": [2, 2]}
USUAL = Preprocessing((32, 32), (0.5,) * 3, (0.25,) * 3)
CLASSIFIER = ModelConfig("couplformer_micro", SMALL | {"num_classes": 3}, USUAL, CLASSES)
CONFIGS = {
    "classification": CLASSIFIER,
    "resnet": ModelConfig("resnet10t", {"num_classes": 3}, USUAL, CLASSES),
    "multilabel": dataclasses.replace(CLASSIFIER, task="multilabel", thresholds=[0.01, 0.5, 0.99]),
    "detection": ModelConfig(
        "couplformer_micro",
        SMALL,
        dataclasses.replace(USUAL, fit="within"),
        CLASSES,
        "detection",
        detector={"channels": 8, "proposals": 10, "max_objects": 3},
        category_ids=[3, 5, 9],
    ),
    "segmentation": ModelConfig(
        "couplformer_micro",
        SMALL,
        dataclasses.replace(USUAL, fit="whole"),
        CLASSES,
        "segmentation",
        segmenter={"head": "light", "channels": 8, "tile": 64, "ignore": 255, "ignored_class": None},
        category_ids=[3, 5, 9],
    ),
    "five bands": dataclasses.replace(
        CLASSIFIER,
        arguments=CLASSIFIER.arguments | {"in_chans": 5},
        preprocessing=Preprocessing((32, 32), (0.5,) * 5, (0.25,) * 5, pixel_range=(0, 999), depth="integer", bands=5),
    ),
}


def saved(config, folder):
    torch.manual_seed(0)
    folder.mkdir()
    for name, content in model_files(build(config), config).items():
        (folder / name).write_bytes(content)
    return folder
