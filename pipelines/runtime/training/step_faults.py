"""The faults of a training step that a worker can judge by itself, on Ray Train or in a trial's own process."""

import contextlib
import os
from collections.abc import Iterator

from couplformer.training.loop import Trainer
from pipelines.runtime.cluster import faults
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training import auto_micro_batch


@contextlib.contextmanager
def naming_faults(run: RunFolder, trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, OSError, EOFError) as error:
        who = faults.rank_name(trainer.world.rank, os.getpid(), os.uname().nodename)
        if faults.is_short_of_memory(error):
            raise _out_of_memory(error, who, run, trainer) from None
        if faults.is_dead_loader(error):
            raise faults.diagnose(error, who) or error from None
        raise


def _out_of_memory(error: BaseException, who: str, run: RunFolder, trainer: Trainer) -> Exception:
    on_gpu = trainer.world.device.type == "cuda"
    from_images = faults.fewer_images_help(error, on_gpu)
    what = f"{who} ran out of {'GPU' if on_gpu and from_images else 'host'} memory at step {trainer.step + 1}"
    size = trainer.micro_batch_size
    if not from_images:
        return UsageError(f"{what}. {faults.FEWER_LOADERS}")
    if size == 1:
        return UsageError(f"{what}, on a single image. Set train.grad_checkpointing=true, or use smaller images.")
    if size and trainer.settings.micro_batch_size == "auto":  # a later batch can be larger than the one measured
        return faults.WorkerLostError(f"{what}, so the micro-batches shrink to {auto_micro_batch.halve(run, size)}")
    return UsageError(f"{what}. {faults.FEWER_IMAGES}")
