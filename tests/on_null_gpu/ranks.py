"""DDP on two null GPUs, with gloo in NCCL's place. Each rank prints what its third step asked of the driver."""

import json
import sys

import null_gpu
import timm
import torch
import torch.distributed as dist

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification.training import Classification
from couplformer.training.loop import Trainer
from couplformer.training.world import World
from couplformer_settings.training import TrainSettings


def main(rank, group):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("gloo", f"file://{group}", rank=rank, world_size=2)
    task = Classification(timm.create_model("couplformer_micro"), Preprocessing((32, 32), (0.5,) * 3, (0.25,) * 3))
    for dtype in (torch.bfloat16, torch.float32):  # the trials, while results still read as zero
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype != torch.float32):
            task.model.to(device)(torch.zeros(1, 3, 32, 32, device=device))
    null_gpu.driver().null_gpu_make_copies_real(True)  # DDP sends its parameters' shapes by way of the device

    trainer = Trainer(task, TrainSettings(batch_size=8, micro_batch_size=2), World.current(device), seed=0)
    images, labels = torch.zeros(4, 32, 32, 3, dtype=torch.uint8), torch.zeros(4, dtype=torch.long)
    with null_gpu.counting() as overall:
        for _ in range(3):
            with null_gpu.counting() as last:
                trainer.train_step({"images": images.pin_memory(), "labels": labels.pin_memory()}, 1e-3)
    facts = {"backend": trainer.backend.name, "refusal": trainer.replay.refusal, "faults": overall["faults"]}
    print(json.dumps(dict(last) | facts))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
