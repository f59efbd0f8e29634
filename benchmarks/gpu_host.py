"""The host's time for one training step on a GPU, beside eager Swin-T's. A GPU that is quicker than this waits.

    python benchmarks/gpu_host.py
    python tests/support/null_gpu python benchmarks/gpu_host.py    # on a machine without a GPU

The steps take turns, and each keeps its quickest. The time is that of the processor, in all threads.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification.training import Classification
from couplformer.training.loop import Trainer
from couplformer.training.world import World
from couplformer_settings.training import TrainSettings

SWIN = "swin_tiny_patch4_window7_224"
OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "couplformer_tiny": ("couplformer_tiny", {}),
    "couplformer_tiny, mean": ("couplformer_tiny", {"merge": "mean"}),
    "couplformer_tiny.swin_in1k": ("couplformer_tiny.swin_in1k", {}),
}
BATCH = 128
SIDE = 224
DROP_PATH = 0.2


def own_loop(model: torch.nn.Module) -> Callable[[], object]:
    """The step that anyone would write."""
    images = torch.zeros(BATCH, SIDE, SIDE, 3, device="cuda").permute(0, 3, 1, 2)
    labels = torch.zeros(BATCH, dtype=torch.long, device="cuda")
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def our_loop(model: torch.nn.Module, cuda_graphs: bool) -> Callable[[], object]:
    """The step of `couplformer train`, which also sends and normalises the images, and clips the gradient."""
    task = Classification(model, Preprocessing((SIDE, SIDE), (0.5,) * 3, (0.25,) * 3))
    settings = TrainSettings(batch_size=BATCH, clip_grad=1.0, cuda_graphs=cuda_graphs)
    trainer = Trainer(task, settings, World(torch.device("cuda", 0)), seed=0)
    batch = {
        "images": torch.zeros(BATCH, SIDE, SIDE, 3, dtype=torch.uint8, pin_memory=True),
        "labels": torch.zeros(BATCH, dtype=torch.long, pin_memory=True),
    }
    return lambda: trainer.train_step(batch, 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds

    steps = {}
    for title, is_fused in (("Swin-T", False), ("Swin-T, fused attention", True)):
        timm.layers.set_fused_attn(True, experimental=is_fused)
        steps[title, "a user's"] = own_loop(timm.create_model(SWIN, drop_path_rate=DROP_PATH))
    for title, (name, arguments) in OURS.items():
        create = functools.partial(timm.create_model, name, drop_path_rate=DROP_PATH, **arguments)
        steps[title, "a user's"] = own_loop(create())
        steps[title, "ours, not replayed"] = our_loop(create(), cuda_graphs=False)
        steps[title, "ours"] = our_loop(create(), cuda_graphs=True)
    seconds = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds):
        for case, step in steps.items():
            torch.cuda.synchronize()
            start = time.process_time()
            step()
            seconds[case] = min(seconds[case], time.process_time() - start)

    peer = min(taken for (title, _), taken in seconds.items() if title.startswith("Swin-T"))
    print(f"On {torch.cuda.get_device_name()}, in bf16, with {BATCH} images of {SIDE} x {SIDE}\n")
    print("| model | loop | host ms | of the quicker Swin-T's |\n|---|---|---|---|")
    for (title, loop), taken in seconds.items():
        print(f"| {title} | {loop} | {1000 * taken:.1f} | {taken / peer:.2f} |")


if __name__ == "__main__":
    main()
