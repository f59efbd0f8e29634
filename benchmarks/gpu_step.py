"""A training step on a GPU, against Swin-T's: in the loop that anyone would write, and in that of `couplformer train`.

    python benchmarks/gpu_step.py
    python tests/support/null_gpu python benchmarks/gpu_step.py --no-compiled    # without a GPU: the host's time only

The cases take turns. In a turn the host launches several steps before it waits for the GPU, as in a real run.
"""

import argparse
import functools
import statistics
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
STEPS_A_TURN = 10
DEVICE = torch.device("cuda", 0)

Step = Callable[[], object]


def own_loop(model: torch.nn.Module, compiles: bool = False) -> Step:
    """The step that anyone would write."""
    images = torch.randn(BATCH, SIDE, SIDE, 3, device=DEVICE).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (BATCH,), device=DEVICE)
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-5, fused=True)
    runner: Any = torch.compile(model) if compiles else model

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(runner(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def our_loop(model: torch.nn.Module, compiles: bool = False) -> Step:
    """The step of `couplformer train`, which also normalises the images, clips the gradient, and is replayed."""
    task = Classification(model, Preprocessing((SIDE, SIDE), (0.5,) * 3, (0.25,) * 3))
    trainer = Trainer(task, TrainSettings(batch_size=BATCH, compile=compiles), World(DEVICE), seed=0)
    batch = {
        "images": torch.randint(256, (BATCH, SIDE, SIDE, 3), dtype=torch.uint8, device=DEVICE),
        "labels": torch.randint(1000, (BATCH,), device=DEVICE),
    }
    return lambda: trainer.train_step(batch, 1e-5)


def peak_gib(make: Callable[[], Step]) -> tuple[Step, float]:
    """Make a step and warm it up. Return it with the most memory that its second call held, weights included."""
    before = torch.cuda.memory_allocated()
    step = make()
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated() - before
    step()  # the third is recorded
    return step, peak / 2**30


def turn(step: Step) -> tuple[float, float]:
    """Return the milliseconds that a step takes, and those that the host takes to launch one."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    launched = time.perf_counter()
    for _ in range(STEPS_A_TURN - 1):
        step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / STEPS_A_TURN, 1000 * (launched - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compiled", action="store_true", help="leave out compiled Swin-T, which takes minutes")
    options = parser.parse_args()

    timm.layers.set_fused_attn(True, experimental=True)  # timm leaves Swin's off unless it is asked for
    models = [(title, name, arguments, False) for title, (name, arguments) in OURS.items()]
    models.append(("Swin-T", SWIN, {}, False))
    if not options.no_compiled:
        models.append(("Swin-T, compiled", SWIN, {}, True))
    steps, peaks = {}, {}
    for title, name, arguments, compiles in models:
        for loop_title, loop in (("a user's", own_loop), ("ours", our_loop)):
            model = timm.create_model(name, drop_path_rate=DROP_PATH, **arguments)
            case = title, loop_title
            steps[case], peaks[case] = peak_gib(functools.partial(loop, model, compiles))
    rounds = [{case: turn(step) for case, step in steps.items()} for _ in range(options.rounds)]

    times = {case: statistics.median(one[case][0] for one in rounds) for case in steps}
    peer = min(taken for (title, _), taken in times.items() if title.startswith("Swin-T"))
    print(f"On {torch.cuda.get_device_name()}, in bf16, with {BATCH} images of {SIDE} x {SIDE}\n")
    print("| model | loop | ms | host ms | peak GiB | against the fastest Swin-T |\n|---|---|---|---|---|---|")
    for case, taken in times.items():
        host = statistics.median(one[case][1] for one in rounds)
        print(f"| {' | '.join(case)} | {taken:.1f} | {host:.1f} | {peaks[case]:.2f} | {peer / taken:.2f}x |")


if __name__ == "__main__":
    main()
