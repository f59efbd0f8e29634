import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from training import Noise, Record, fit, make_trainer

from couplformer.training import optimisation
from couplformer.training.loss import Loss
from couplformer.training.meter import DivergedError
from couplformer.training.muon import Muon
from couplformer_settings.training import TrainSettings


def test_accumulation_equals_one_large_batch():
    whole, pieces = make_trainer(), make_trainer(micro_batch_size=3)
    assert fit(whole).metrics[8]["loss"] == pytest.approx(fit(pieces).metrics[8]["loss"], rel=1e-5)
    torch.testing.assert_close(whole.model.state_dict(), pieces.model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resuming_mid_epoch_with_dropout_is_exact(precision, optimizer):
    noisy = {"drop_rate": 0.2, "drop_path_rate": 0.2, "attn_drop_rate": 0.2}
    straight, resumed = (
        make_trainer(noisy, precision=precision, optimizer=optimizer, checkpoint_minutes=0, log_every=1)
        for _ in range(2)
    )
    record = fit(straight)
    resumed.restore(record.states[3])
    assert list(fit(resumed).metrics) == [4, 5, 6, 7, 8]
    torch.testing.assert_close(straight.model.state_dict(), resumed.model.state_dict(), rtol=0, atol=0)
    assert straight.scaler.state_dict() == resumed.scaler.state_dict()
    assert straight.scaler.is_enabled() == (precision == "fp16")


def test_reports_come_by_interval_and_at_each_epochs_end():
    record = fit(make_trainer(log_every=3, eval_every=2))
    assert list(record.metrics) == [1, 3, 4, 6, 8] and list(record.states) == [4, 8]
    assert [step for step, metrics in record.metrics.items() if "top1" in metrics] == [8]


def test_a_loss_that_turns_nan_stops_the_run_at_its_step():
    trainer, record = make_trainer(), Record()
    trainer.model.register_forward_hook(lambda model, inputs, out: out * float("nan") if trainer.step == 5 else out)
    with pytest.raises(DivergedError, match="at step 6"):
        trainer.fit(Noise(), None, record)
    assert list(record.states) == [4]


def test_gradients_are_clipped():
    trainer, norms = make_trainer(clip_grad=0.01), []
    gradients = lambda: [parameter.grad for parameter in trainer.model.parameters()]  # noqa: E731
    trainer.optimizers[0].register_step_pre_hook(
        lambda *_: norms.append(torch.nn.utils.get_total_norm(gradients()).item())
    )
    fit(trainer)
    assert norms == pytest.approx([0.01] * 8, rel=1e-3)


@pytest.mark.parametrize("settings", [{"clip_grad": None}, {"clip_grad": 0.01}, {"clip_grad": 0, "precision": "fp16"}])
def test_the_gradients_norm_is_reported_before_clipping_and_without_the_loss_scale(settings):
    plain = make_trainer()
    batch = next(Noise().between(0, 1))
    loss = plain.task.loss_with_parts(plain.model, batch).total / 7
    norm = torch.cat([part.flatten() for part in torch.autograd.grad(loss, plain.model.parameters())]).norm()
    trainer = make_trainer(max_steps=1, **settings)
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=16, enabled="precision" in settings)
    assert fit(trainer).metrics[1]["grad_norm"] == pytest.approx(norm.item(), rel=0.02)


def test_only_matrices_are_decayed():
    trainer = make_trainer({"position": "learned"})
    decayed = {p for group in trainer.optimizers[0].param_groups if group["weight_decay"] for p in group["params"]}
    for name, parameter in trainer.model.named_parameters():
        assert (parameter in decayed) == (name.endswith("weight") and "norm" not in name), name


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (6, 4, 3, 3)])
def test_muon_steps_as_pytorchs_does(shape):
    torch.manual_seed(0)
    start, gradients = torch.randn(2, *shape) / 100, torch.randn(3, 2, *shape)
    ours, theirs = ([weight.clone().requires_grad_() for weight in stack] for stack in (start, start.flatten(2)))
    reference = torch.optim.Muon(theirs, 0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    for weights, optimizer in ((ours, Muon([{"params": ours, "weight_decay": 0.5}], 0.1)), (theirs, reference)):
        for step in gradients:
            for weight, gradient in zip(weights, step, strict=True):
                weight.grad = gradient.view_as(weight).clone()
            optimizer.step()
    for one, other in zip(ours, theirs, strict=True):
        assert (one.flatten(1) - other).norm() < 0.04 * other.norm()  # PyTorch's works in bf16


def test_muon_gets_the_hidden_matrices_and_adamw_the_rest():
    trainer = make_trainer({"stem": "pooled", "local": True}, optimizer="muon")
    adamw, muon = ({p for group in one.param_groups for p in group["params"]} for one in trainer.optimizers)
    for name, parameter in trainer.model.named_parameters():
        is_hidden = name.endswith(("convs.1.weight", "qkv.weight", "proj.weight", "fc1.weight", "fc2.weight"))
        assert (parameter in muon, parameter in adamw) == (is_hidden, not is_hidden), name


def test_an_fp16_overflow_in_one_optimiser_skips_the_step_in_both():
    trainer = make_trainer(optimizer="muon", precision="fp16")
    before = {key: value.clone() for key, value in trainer.model.state_dict().items()}
    trainer.model.head.bias.register_hook(lambda gradient: gradient * float("nan"))
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=1)  # so that nothing else overflows
    trainer.train_step(next(Noise().between(0, 1)), 1e-2)
    torch.testing.assert_close(dict(trainer.model.state_dict()), before, rtol=0, atol=0)


def test_the_schedule_warms_up_then_follows_a_cosine():
    settings = TrainSettings(epochs=10, warmup_epochs=2, lr=1.0, min_lr=0.1)
    rates = [optimisation.learning_rate(settings, step, 10) for step in range(100)]
    assert rates[:20] == pytest.approx([step / 20 for step in range(1, 21)])
    assert rates[60] == pytest.approx(0.55) and rates[99] == pytest.approx(0.1, abs=1e-3)
    linear = settings.model_copy(update={"schedule": "linear"})
    assert optimisation.learning_rate(linear, 40, 10) == pytest.approx(0.775)


@pytest.mark.slow
def test_a_compiled_model_trains_alike_and_saves_plain_names(monkeypatch):
    torch.compiler.reset()  # other tests' models would make it trace this one's sizes as variables
    compiler = CompileCounterWithBackend("aot_eager")  # no C++ build
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=compiler, fullgraph=True))
    eager = make_trainer(max_steps=2)
    expected = fit(eager)
    record = fit(make_trainer(max_steps=2, compile=True))
    assert compiler.frame_count == 1
    assert record.metrics[2]["loss"] == pytest.approx(expected.metrics[2]["loss"], rel=1e-4)
    eager.restore(record.states[2])


@pytest.mark.gpu
@pytest.mark.parametrize("compile_model", [False, True])
def test_a_step_on_a_gpu_never_waits_for_it(compile_model):
    trainer = make_trainer(device="cuda", compile=compile_model)
    batches = [{key: value.pin_memory() for key, value in batch.items()} for batch in Noise().between(0, 3)]
    trainer.train_step(batches[0], 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [trainer.train_step(batch, 1e-3) for batch in batches[1:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def test_scoring_turns_tf32_off_and_back_on():
    trainer, seen = make_trainer(), []
    trainer.model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    trainer.evaluate(Noise().between(0, 1))
    assert seen == [False] and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_the_parts_of_a_loss_are_reported_as_means_and_do_not_change_the_weights(micro_batch_size):
    plain, in_parts = (make_trainer(micro_batch_size=micro_batch_size, log_every=3) for _ in range(2))

    def loss_with_parts(model, batch):
        total = in_parts.task.loss(model, batch)
        return Loss(total, {"quarter": total / 4, "images": torch.tensor(float(len(batch["images"])))})

    in_parts.task.loss_with_parts = loss_with_parts
    without, reports = fit(plain).metrics, fit(in_parts).metrics
    assert sorted(reports) == [1, 3, 4, 6, 8] and not any(name.startswith("loss/") for name in without[8])
    for metrics in reports.values():
        assert (metrics["loss/quarter"], metrics["loss/images"]) == pytest.approx((metrics["loss"] / 4, 1))
    torch.testing.assert_close(in_parts.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
