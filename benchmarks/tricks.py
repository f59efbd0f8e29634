"""Try one published trick on a short run of `cifar10-best`, and score it on held-out training images.

The seconds are the processor's, summed over the threads.

python benchmarks/tricks.py lookahead data.path=shards/cifar10 seed=1
"""

import argparse
import json
import time

import numpy as np
import torch
from torch import nn

from couplformer import saved
from couplformer.hardware import keep_freed_memory
from couplformer.models.layers import Block
from couplformer.training.image_scales import shrunken
from couplformer.training.loop import Trainer
from couplformer.training.optimisation import learning_rate
from couplformer.training.world import World
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.loader import EvaluationBatches, TrainingBatches
from data_prep.order import epoch_order
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.training.plan import make_plan

SHORT_RUN = ["train.epochs=2", "train.warmup_epochs=0.1"]
TRICKS = ("none", "norm-biases", "lookahead", "alternate-flips", "mimetic", "shrink-early", "crop-early")
SMALL_SCALE = 0.75
SMALL_SHARE = 0.6  # of the steps


def hasten_norm_biases(trainer: Trainer, factor: float = 8) -> None:
    biases = [part.bias for part in trainer.model.modules() if isinstance(part, nn.BatchNorm2d | nn.LayerNorm)]
    biases = [bias for bias in biases if bias is not None]
    adamw = trainer.optimizers[0]
    for group in adamw.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in set(biases)]
    adamw.add_param_group({"params": biases, "weight_decay": 0.0, "lr_scale": factor})


@torch.no_grad()
def look_ahead(model: nn.Module, slow: list[torch.Tensor], done: float) -> None:
    """Move the slow weights towards the model's, less so late in the run, and go on from there."""
    for behind, parameter in zip(slow, model.parameters(), strict=True):
        parameter.copy_(behind.lerp_(parameter, 1 - 0.95**5 * done**3))


@torch.no_grad()
def start_mimetic(block: Block) -> None:
    """Give the product of q and k a positive diagonal, and that of v and the projection a negative one."""
    dim = block.attn.proj.in_features

    def factors(noise: float, diagonal: float, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        u, s, v = torch.linalg.svd(noise * torch.randn(dim, dim) / dim**0.5 + diagonal * torch.eye(dim))
        return (u * s.sqrt()).T[:rank], (s.sqrt()[:, None] * v)[:rank]

    queries, keys = zip(*(factors(0.7, 0.7, block.attn.head_dim) for _ in range(block.attn.heads)), strict=True)
    values, projection = factors(0.4, -0.4, dim)
    block.attn.qkv.weight.copy_(torch.cat([*queries, *keys, values]))
    block.attn.proj.weight.copy_(projection.T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trick", choices=TRICKS)
    parser.add_argument("overrides", nargs="*", help="data.path must be a prepared set")
    options = parser.parse_args()
    trick = options.trick
    keep_freed_memory()  # as a run's worker does
    own_flips = ["augment.flip=false"] if trick == "alternate-flips" else []
    recipe = load_recipe("cifar10-best", [*SHORT_RUN, *own_flips, *options.overrides, "name=trick"])
    data = PreparedSet(recipe.data.path, holdout=0.1)
    plan = make_plan(recipe, Location.of("."), data)
    torch.manual_seed(recipe.seed)
    model = saved.build(plan.config)
    if trick == "mimetic":
        for block in model.modules():
            if isinstance(block, Block):
                start_mimetic(block)
    samples = data.split("train")
    parts = plan.task.training(recipe, plan.config, model, samples)
    batches = TrainingBatches(samples, parts.transform, recipe.train.batch_size, recipe.seed)
    trainer = Trainer(parts.task, recipe.train, World(torch.device("cpu")), recipe.seed)
    if trick == "norm-biases":
        hasten_norm_biases(trainer)
    slow = [parameter.detach().clone() for parameter in model.parameters()]
    is_flipped_first = np.random.default_rng(recipe.seed).random(len(samples)) < 0.5

    steps = plan.steps
    if trick.endswith("-early"):  # as many more steps as the same number of pixels allows
        steps = round(steps / (1 - SMALL_SHARE + SMALL_SHARE * SMALL_SCALE**2))
    schedule = recipe.train.model_copy(update={"epochs": steps, "max_steps": steps})
    started = time.process_time()
    for step, batch in enumerate(batches.between(0, steps)):
        if trick == "alternate-flips":
            epoch, number = divmod(step, batches.steps_per_epoch)
            rows = epoch_order(samples.shard, recipe.seed, epoch, recipe.train.batch_size)[number]
            flips = torch.from_numpy(is_flipped_first[rows] ^ bool(epoch % 2))
            batch["images"][flips] = batch["images"][flips].flip(2)
        if trick == "shrink-early" and step < round(SMALL_SHARE * steps):
            batch["images"] = shrunken(batch["images"], SMALL_SCALE)
        if trick == "crop-early" and step < round(SMALL_SHARE * steps):  # the recipe has shifted each image already
            margin = round(batch["images"].shape[1] * (1 - SMALL_SCALE) / 2)
            batch["images"] = batch["images"][:, margin:-margin, margin:-margin]
        trainer.train_step(batch, learning_rate(schedule, step, batches.steps_per_epoch))
        if trick == "lookahead" and ((step + 1) % 5 == 0 or step + 1 == steps):
            look_ahead(model, slow, (step + 1) / steps)
    seconds = round(time.process_time() - started)
    scores = trainer.evaluate(EvaluationBatches(data.split("val"), parts.evaluation_transform, 128))
    found = {name: round(scores[name], 4) for name in ("top1", "eval_loss")}
    print(json.dumps({"trick": trick, "overrides": options.overrides, "steps": steps, "seconds": seconds} | found))


if __name__ == "__main__":
    main()
