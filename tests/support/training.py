"""A trainer on noise, with no shards and no run folder."""

import timm
import torch

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import Classification
from couplformer.training.loop import Trainer
from couplformer.training.world import World
from couplformer_settings.training import TrainSettings


class Noise:
    steps_per_epoch = 4

    def between(self, start, stop):
        for step in range(start, stop):
            generator = torch.Generator().manual_seed(step)
            images = torch.randint(256, (7, 8, 8, 3), dtype=torch.uint8, generator=generator)
            yield {"images": images, "labels": torch.randint(10, (7,), generator=generator)}


class Record:
    def __init__(self):
        self.metrics, self.states = {}, {}
        self.log = self.metrics.__setitem__
        self.wants_stop = self.wants_save = lambda: False

    def save(self, step, state):
        self.states[step] = bytes(state)


def make_trainer(model_arguments=None, device="cpu", model=None, **settings):
    torch.manual_seed(0)
    model = model or timm.create_model("couplformer_micro", dim=16, depths=2, **model_arguments or {})
    task = Classification(model, Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3))
    return Trainer(
        task, TrainSettings(**{"epochs": 2, "batch_size": 7} | settings), World(torch.device(device)), seed=0
    )


def fit(trainer):
    record = Record()
    trainer.fit(Noise(), list(Noise().between(0, 2)), record)
    return record
