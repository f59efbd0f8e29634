"""What each process of a test's DDP group runs."""

import torch
import torch.distributed as dist

import couplformer
from data_prep.dataset import PreparedSet
from pipelines.runtime.scoring.evaluation import evaluate_model
from pipelines.runtime.training.worker import train_worker


def train_and_score(rank, size, plans, folder, start_steps=None):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=size)
    starts = zip(plans, start_steps or [0] * len(plans), strict=True)
    scores = [train_worker(plan, step, "cpu", 1) for plan, step in starts]
    if rank == 0:
        torch.save(scores, folder / "scores")
    dist.destroy_process_group()


def scores_of(plan):
    return evaluate_model(couplformer.load(plan.run.uri), PreparedSet(plan.data), None, 8, torch.device("cpu"))
