"""Inject faults into runs on Ray Train with two workers, and print what happens after each.

    python benchmarks/faults.py

One run goes through all the faults that it should survive, and its weights are compared with an undisturbed run's.
Each other fault gets a run of its own. Errors of CUDA and NCCL are raised with those libraries' texts.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from couplformer.models.attention import CoupledAttention
from couplformer.training import pulse
from data_prep.files import Location

FOLDER = "COUPLFORMER_FAULTS"  # holds one file for each fault that is still to come, named RANK-STEP
STEPS_APART = 8
RECIPE = ["data.image_size=8", "model.dim=16", "model.depths=1", "model.drop_rate=0.2", "model.attention=faults:Faulty"]
RECIPE += ["train.batch_size=8", "train.max_steps=80", "train.micro_batch_size=auto", "train.checkpoint_minutes=0"]
RECIPE += ["data.loader_workers=1", "ray.workers=2", "ray.gpu=false", "ray.hang_minutes=1"]


def raising(text: str) -> Callable[[], None]:
    def fault() -> None:
        raise RuntimeError(text)

    return fault


def kill_loader() -> None:
    for loader in multiprocessing.active_children():
        loader.kill()


def die_while_writing() -> None:
    """Leave half of the next checkpoint, at a time when training has gone on by a step."""
    write = Location.write

    def dying(file: Location, data: bytes, durable: bool = True) -> None:
        if file.name != "state.safetensors":
            return write(file, data, durable)
        write(file, data[: len(data) // 2])
        while pulse.latest().step <= int(file.parent.name.removeprefix("step-")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    Location.write = dying  # type: ignore[assignment, method-assign]


# The name, the rank that it strikes, and the fault
SURVIVED: dict[str, tuple[int, Callable[[], Any]]] = {
    "ECC error": (1, raising("CUDA error: uncorrectable ECC error encountered")),
    "failed launch": (0, raising("CUDA error: unspecified launch failure")),
    "killed loader": (1, kill_loader),
    "hung rank": (1, lambda: time.sleep(10**6)),
    "frozen process": (1, lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "kill during a write": (0, die_while_writing),
}
FINAL: dict[str, tuple[int, Callable[[], Any]]] = {
    "NCCL's set-up": (1, raising("NCCL error in: NCCLUtils.cpp\nLast error:\nBootstrap : no socket interface found")),
    "device-side assert": (1, raising("CUDA error: device-side assert triggered")),
}


class Faulty(CoupledAttention):
    def forward(self, x: torch.Tensor, mask: Any = None) -> torch.Tensor:
        if x.requires_grad and dist.is_initialized():
            order = Path(os.environ[FOLDER]) / f"{dist.get_rank()}-{pulse.latest().step}"
            if order.exists():
                name = order.read_text()
                order.unlink()
                (SURVIVED | FINAL)[name][1]()
        return super().forward(x, mask)


class Retries(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.causes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)
        if "starting again" in record.getMessage():
            self.causes.append(record.getMessage())


def main() -> None:
    from pipelines.runtime.cluster import connection
    from pipelines.runtime.config.loading import load_recipe
    from pipelines.runtime.console.output import route_logs
    from pipelines.runtime.errors import RunFailedError, UsageError
    from pipelines.runtime.training.driver import run_training

    route_logs(retries := Retries())
    table = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ[FOLDER] = str(folder)
        stack.enter_context(connection.connected(None))

        def train(name: str, faults: dict[str, tuple[int, Callable[[], Any]]]) -> bytes:
            retries.causes.clear()
            for number, (fault, (rank, _)) in enumerate(faults.items(), 1):
                (folder / f"{rank}-{number * STEPS_APART}").write_text(fault)
            run_training(load_recipe("quickstart", [*RECIPE, f"storage={folder}/runs", f"name={name}"]))
            return (folder / "runs" / name / "model/model.safetensors").read_bytes()

        weights = train("broken", SURVIVED)
        table += [(fault, f"continued: {cause}") for fault, cause in zip(SURVIVED, retries.causes, strict=True)]
        is_same = weights == train("straight", {})
        for number, fault in enumerate(FINAL):
            try:
                train(f"final-{number}", {fault: FINAL[fault]})
                table.append((fault, f"continued: {retries.causes}"))
            except (UsageError, RunFailedError) as error:
                lines = str(error).strip().splitlines()
                table.append((fault, f"ended after {len(retries.causes)} retries: {lines[0]} ... {lines[-1]}"))
    for fault, outcome in table:
        print(f"{fault:20} {outcome}")
    print(f"The same weights as an undisturbed run, bit for bit: {is_same}")


if __name__ == "__main__":
    main()
