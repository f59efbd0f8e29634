"""What a GPU would do, by count and by compiling ahead of time. None of it needs a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from sanitizer import kernel_names
from torch._subclasses import FakeTensorMode
from training import make_trainer

from couplformer.benchmark.launches import Operation, counting, inference_work, training_work

pytest.importorskip("triton")
PAPERS_BATCH = (128, 3, 224, 224)
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}


def models(**arguments):
    ours = timm.create_model("couplformer_tiny", **arguments)
    ours.set_implementation("triton")
    return ours, timm.create_model("swin_tiny_patch4_window7_224", **arguments)


def moved(work):
    return sum(operation.bytes_moved for operation in work.operations)


@pytest.mark.parametrize("drop_path", [0.0, 0.2])
def test_a_step_launches_and_moves_less_than_swins_and_never_waits(drop_path):
    ours, swin = (training_work(model, PAPERS_BATCH) for model in models(drop_path_rate=drop_path))
    assert ours.launches["mix.mix"] == 12 * 2  # what runs inside our operators is counted
    assert ours.launches.total() <= 0.6 * swin.launches.total()
    assert moved(ours) <= 0.45 * moved(swin)
    assert not ours.waits


def test_full_attention_with_a_bias_takes_as_few_launches_at_any_size():
    with torch.device("meta"):
        model = timm.create_model("couplformer_tiny.swin_in1k")
    model.set_implementation("triton")
    launches = training_work(model, (2, 3, 800, 1333), padded=True).launches
    assert launches["full.attend"] == 8 and launches.total() < 800


def test_the_counter_skips_views_and_sees_bytes_products_and_waits():
    x = torch.ones(4, 8)
    with counting() as work:
        product = x.T.reshape(8, 4) @ x
        (product + x[:1].expand(8, 8)).sum().item()
    assert work.launches.keys() == {"mm", "add", "sum", "_local_scalar_dense"}
    assert work.operations[:2] == [Operation("mm", 4 * (32 + 32 + 64), 2 * 8 * 4 * 8), Operation("add", 4 * 136, 0)]
    assert work.waits.total() == 1
    with counting() as work:
        x.cpu().tolist()
    assert work.waits.keys() == {"cpu", "tolist"}


def test_a_step_of_the_real_loop_never_waits():
    trainer = make_trainer(backend="plain")
    batch = {"images": torch.zeros(4, 8, 8, 3, dtype=torch.uint8), "labels": torch.zeros(4, dtype=torch.long)}
    with counting() as work:
        trainer.train_step(batch, 0.01)
    assert work.launches["_fused_adamw_"] and not work.waits


def test_every_tensor_of_a_padded_forward_pass_is_on_the_gpu():
    model = timm.create_model("couplformer_micro", offset_bias=2, attn_drop_rate=0.1, drop_path_rate=0.1)
    state = model.state_dict()
    with FakeTensorMode():
        weights = {name: torch.empty(t.shape, dtype=t.dtype, device="cuda:0") for name, t in state.items()}
        inputs = torch.empty(2, 3, 21, 30, device="cuda:0"), torch.empty(2, 2, dtype=torch.long, device="cuda:0")
        with counting() as work, torch.no_grad():
            torch.func.functional_call(model, weights, inputs)
    tensors = [one for launch in work.triton_launches for one in launch.arguments if isinstance(one, torch.Tensor)]
    assert {tensor.device.type for tensor in tensors} == {"cuda"}
    assert not work.waits


def test_inference_launches_less_than_swins():
    ours, swin = (inference_work(model.eval(), PAPERS_BATCH) for model in models())
    assert ours.launches.total() <= 0.6 * swin.launches.total()


@pytest.mark.slow
@pytest.mark.parametrize("card", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(card):
    program = Path(__file__).parents[2] / "support/kernel_builds.py"
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    builds = json.loads(subprocess.check_output([sys.executable, program, str(card)], env=environment))
    assert {build["kernel"] for build in builds} == kernel_names()
    for build in builds:
        assert build["shared"] <= SHARED_MEMORY[card], build
        assert build["spilled"] == 0 and build["atomics"] == 0, build
        assert all("tf32x3" in product for product in build["float32_products"]), build
        if build["kernel"].startswith(("mix.", "mlp.", "full.")):
            wanted = {"torch.bfloat16": "bf16", "torch.float16": "f16", "torch.float32": "tf32"}[build["dtype"]]
            assert build["tensor_core_inputs"] == [wanted], build
        if build["kernel"] == "pool.plane_scores_backward":
            assert build["float32_products"] and build["tensor_core_inputs"] in ([], ["tf32"]), build
