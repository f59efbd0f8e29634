"""The Triton back end against the plain form: on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from couplformer import CouplformerError, backends
from couplformer.backends import parity, triton
from couplformer.backends.triton import launching
from couplformer.precision import DTYPES, without_tf32

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ARGUMENTS = st.fixed_dictionaries(
    {
        "heads": st.sampled_from([1, 2, 3]),
        "merge": st.sampled_from(["pool", "concat", "mean"]),
        "scale": st.sampled_from(["length", "paper"]),
        "offset_bias": st.sampled_from([0, 1, 4]),
        "attn_drop_rate": st.sampled_from([0.0, 0.3]),
    }
)
GRIDS = st.tuples(st.integers(1, 2), st.integers(1, 19), st.integers(1, 19))


def pair(**arguments):
    """A model on the kernels, whose grid is its input, and its plain twin."""
    torch.manual_seed(0)
    usual = {"dim": 12, "depths": 1, "heads": 2, "patch_size": 1, "stem": "patch", "mlp_ratio": 1, "local": False}
    model = timm.create_model("couplformer_micro", **usual | arguments).to(DEVICE)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    plain = copy.deepcopy(model)
    model.set_implementation("triton")
    plain.set_implementation("plain")
    return model, plain


@without_tf32()
def results(model, images, sizes=None):
    torch.manual_seed(1)
    logits = model(images.requires_grad_(), sizes)
    return [
        logits,
        *torch.autograd.grad(logits.sin().sum(), [images, *(p for p in model.parameters() if p.requires_grad)]),
    ]


def assert_same(ours, expected):
    for one, other in zip(ours, expected, strict=True):
        assert (one - other).abs().max() <= 1e-4 * max(1, other.abs().max())


@pytest.fixture
def fresh_trials(monkeypatch):
    monkeypatch.setattr(triton, "_verdict", functools.cache(triton._verdict.__wrapped__))


@settings(max_examples=12)
@given(ARGUMENTS, GRIDS, st.booleans())
@example({"heads": 1, "offset_bias": 2}, (1, 1, 336), False)
@example({"heads": 1, "merge": "concat"}, (2, 70, 1), True)
@example({"merge": "mean", "value_conv": 3, "offset_bias": 2, "attn_drop_rate": 0.3}, (2, 35, 3), True)
@example({"depths": [1, 1], "drop_path_rate": 0.5, "local": True}, (3, 5, 3), True)
@example({"depths": [1, 1], "attention": ["coupled", "full"], "offset_bias": 2, "value_conv": 5}, (2, 6, 5), True)
def test_logits_and_every_gradient_equal_the_plain_forms(arguments, grid, padded):
    batch, height, width = grid
    model, plain = pair(**arguments)
    images = torch.randn(batch, 3, height, width, device=DEVICE)
    sizes = [(max(1, height - 3 * n), max(1, width // (n + 1) - 1)) for n in range(batch)] if padded else None
    assert_same(results(model, images, sizes), results(plain, images, sizes))


@without_tf32()
def test_inference_equals_the_plain_form():
    model, plain = pair(offset_bias=2, attn_drop_rate=0.5)
    images = torch.randn(2, 3, 5, 6, device=DEVICE)
    with torch.inference_mode():
        assert_same([model.eval()(images, [(5, 6), (2, 3)])], [plain.eval()(images, [(5, 6), (2, 3)])])


@pytest.mark.parametrize("precision", DTYPES)
def test_the_trial_passes_with_room_to_spare(precision):
    worst = parity.compare(backends.TRITON, DEVICE, DTYPES[precision])
    assert worst.size < worst.tolerance / 2, worst


@pytest.mark.parametrize(
    ("dim", "arguments", "grid"),
    [  # the MLP in one launch, computed again, and kept
        (24, {"merge": "concat", "value_conv": 3, "drop_path_rate": 0.4, "depths": 2}, (9, 8)),
        (136, {"merge": "mean", "drop_path_rate": 0.4, "depths": 2, "heads": 1}, (9, 8)),
        (264, {"merge": "mean", "heads": 1}, (9, 8)),
        (24, {"attention": "full", "offset_bias": 9}, (19, 10)),
    ],
)
def test_the_kernels_for_16_bits_equal_the_plain_form_on_tiles_that_are_not_full(dim, arguments, grid):
    model, plain = pair(dim=dim, mlp_ratio=1.25, **arguments)
    images = torch.randn(2, 3, *grid, device=DEVICE)
    sizes = [grid, (grid[0] - 4, grid[1] - 3)]
    for parameter, twin in zip(model.parameters(), plain.parameters(), strict=True):
        twin.data = parameter.data = parameter.data * (4 / dim**0.5 if parameter.ndim == 2 else 1)
    with torch.autocast(DEVICE.type, torch.float16):
        ours, expected = results(model, images, sizes), results(plain, images, sizes)
    for one, other in zip(ours, expected, strict=True):
        assert (one - other).norm() <= 2e-2 * other.norm()


def test_frozen_weights_get_no_gradient_and_the_others_are_right():
    model, plain = pair(merge="mean", depths=[1, 1])
    images = torch.randn(2, 3, 4, 6, device=DEVICE)
    for frozen in ("weight", "bias"):
        for each in (model, plain):
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(not name.endswith(frozen))
        assert_same(results(model, images), results(plain, images))


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{}, {"merge": "mean", "attention": ["coupled", "full"], "value_conv": 3}])
def test_the_kernels_are_operators_of_one_compiled_graph(arguments):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    operators = set()

    def note(graph, inputs):
        operators.update(node.target for node in graph.graph.nodes)
        return make_boxed_func(graph)

    torch.compiler.reset()
    model, plain = pair(
        depths=[1, 1], offset_bias=2, attn_drop_rate=0 if arguments else 0.2, drop_path_rate=0.3, **arguments
    )
    compiled = torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=note, bw_compiler=note))
    images = torch.randn(2, 3, 4, 3, device=DEVICE)
    sizes = torch.tensor([(4, 3), (2, 2)])
    assert_same(results(compiled, images, sizes), results(plain, images, sizes))
    assert {torch.ops.couplformer.coupled_attention.default, torch.ops.couplformer.norm_backward.default} <= operators


def test_a_backward_kernel_that_is_a_thousandth_off_is_never_used(monkeypatch, fresh_trials):
    load = launching.load
    kernel = "mix.correlate"

    class Faulty:
        def __getitem__(self, programs):
            def launch(*arguments, **constants):
                load(kernel)[programs](*arguments, **constants)
                arguments[3].mul_(1.001)

            return launch

    monkeypatch.setattr(launching, "load", lambda name: Faulty() if name == kernel else load(name))
    with pytest.raises(CouplformerError, match="triton back end cannot be used.*wrong result: .*gradient"):
        pair()[0](torch.randn(1, 3, 2, 2, device=DEVICE))


def test_kernels_that_do_not_compile_are_tried_once_and_leave_the_random_stream(monkeypatch, fresh_trials):
    attempts = []

    def load(kernel):
        attempts.append(kernel)
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(launching, "load", load)
    x = torch.zeros(1, 2, 2, 8, device=DEVICE)
    state = torch.get_rng_state()
    for _ in range(2):
        assert "failed with RuntimeError: Failed to find C compiler" in backends.TRITON.declines(x)
    assert len(attempts) == 1
    assert torch.equal(state, torch.get_rng_state())


def test_threads_share_one_trial_and_a_full_memory_is_no_verdict(monkeypatch, fresh_trials):
    trials = []

    def compare(*arguments):
        trials.append(arguments)
        if len(trials) == 1:
            raise torch.OutOfMemoryError
        time.sleep(0.1)
        return parity.Difference("", 0, 1)

    monkeypatch.setattr(parity, "compare", compare)
    x = torch.zeros(1, 2, 2, 8, device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError):
        backends.TRITON.declines(x)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(backends.TRITON.declines, [x] * 3)) == [None] * 3
    assert len(trials) == 2


def test_an_old_card_gets_the_plain_form_and_one_warning(monkeypatch, fresh_trials, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    backends._warn_once.cache_clear()
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(1, 2, 2, 8, device="cuda:0")
        assert [backends.for_input("native", x).name for _ in range(2)] == ["plain", "plain"]
        with pytest.raises(CouplformerError, match="this GPU has 7.5"):
            backends.for_input("triton", x)
    assert caplog.text.count("needs compute capability 8.0") == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((1, 2, 513, 8), torch.float32, "512 cells a side"),
        ((0, 2, 2, 8), torch.float32, "empty"),
        ((1, 2, 2, 8), torch.float64, "no kernels for torch.float64"),
    ],
)
def test_it_says_why_it_declines_an_input(shape, dtype, reason):
    assert reason in backends.TRITON.declines(torch.zeros(shape, dtype=dtype, device=DEVICE))
