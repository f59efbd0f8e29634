"""A detector under the benchmark, the attention analysis and the ONNX export."""

import argparse
import json

import numpy as np
import onnx
import pytest
import torch

from couplformer import onnx_export, saved
from couplformer.analysis import attention_maps, measure_locality
from couplformer.benchmark import arguments, timing
from couplformer.benchmark.cases import Case, Subject
from couplformer.benchmark.suite import run_benchmark
from couplformer.errors import CouplformerError
from couplformer.models.attention import CoupledAttention
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.detection import onnx_form
from couplformer.tasks.detection.model import Detector

SMALL = {"dim": 16, "depths": [1, 1], "heads": 2}
HEADS = {"channels": 8, "proposals": 32, "sampled_boxes": 8, "max_objects": 10}
CONFIG = saved.ModelConfig(
    "couplformer_micro",
    SMALL,
    Preprocessing((48, 80), (0.5,) * 3, (0.25,) * 3, fit="within"),
    classes=[f"kind {number}" for number in range(40)],
    task="detection",
    detector=HEADS,
    category_ids=list(range(100, 140)),
)


def detector(name="couplformer_micro", backbone=SMALL, classes=3, masks=True):
    torch.manual_seed(0)
    return Detector(name, backbone, classes, masks=masks, **HEADS).eval()


@pytest.fixture
def folder(tmp_path):
    for name, content in saved.model_files(saved.build(CONFIG), CONFIG).items():
        (tmp_path / name).write_bytes(content)
    return str(tmp_path)


@pytest.fixture(scope="module")
def exported():
    model = detector()
    return model, onnx_form.to_onnx(model)


def benchmark(*words):
    parser = argparse.ArgumentParser()
    arguments.add_arguments(parser)
    return run_benchmark(parser.parse_args([*words, "--device", "cpu", "--repeats", "1", "--batch-sizes", "2"]))["rows"]


@pytest.mark.slow
def test_the_benchmark_times_a_detector_and_measures_its_memory(folder, monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_TURN", 0)
    rows = benchmark(f"{folder}@eager,onnx,train")
    assert [(row["mode"], row["status"], row["height"], row["width"]) for row in rows] == [
        (mode, "ok", 48, 80) for mode in ("eager", "onnx", "train")
    ]
    assert all(row["median_ms"] > 0 and row["peak_memory_mib"] > 0 for row in rows)
    assert rows[0]["parameters"] == sum(weight.numel() for weight in saved.build(CONFIG).parameters())
    assert rows[2]["kept_mib_per_image"] > 0 and rows[0]["macs"] is None


def test_the_benchmarks_detector_does_all_of_its_work(folder, tmp_path):
    subject = Subject.parse(folder, ["eager"])
    case = Case(subject, "eager", (48, 80), 2, "fp32", torch.device("cpu"))
    assert [len(objects["masks"]) for objects in case.prepare(tmp_path)()] == [10, 10]  # though no score is near 0.05

    model, workload = subject.build(case.size).train(), subject.workload
    targets = workload.targets(model, case.images())
    workload.loss(workload.forward(model, case.images(), targets), targets).backward()
    for part in (model.backbone.body.stem, model.rpn, model.roi_heads.box_predictor, model.roi_heads.mask_predictor):
        assert all(weight.grad.any() for weight in part.parameters())


@pytest.mark.parametrize("mode", ["optimized", "compiled", "int8", "train-compiled"])
def test_modes_that_need_fixed_shapes_are_refused_for_a_detector(folder, mode):
    with pytest.raises(CouplformerError, match=f"the mode {mode} does not apply to .*choose from eager, onnx"):
        benchmark(folder, "--modes", "eager", mode)


def test_the_analysis_sees_the_attention_that_the_detector_applies():
    model, images, seen = detector(), torch.randn(1, 3, 40, 56), []
    for weight in model.backbone.body.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    found = attention_maps(model, images)
    assert [(maps.grid, maps.stride) for maps in found] == [((10, 14), 4), ((5, 7), 8)]

    attention = model.backbone.body.stages[1].blocks[0].attn
    attention.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(images)
    rows, columns = attention.maps(seen[0][:, :5, :7])  # the rest is the detector's padding
    torch.testing.assert_close((found[1].rows, found[1].columns), (rows, columns), atol=1e-4, rtol=0)


def test_a_detectors_locality_is_averaged_over_images_of_any_size():
    model, wide, tall = detector("test_vit", {"depth": 2}), torch.randn(2, 3, 48, 80), torch.randn(1, 3, 70, 48)
    tables = [measure_locality(model, batches) for batches in ([wide, tall], [wide], [tall])]
    both, of_wide, of_tall = (np.array([row["mad_pixels"] for row in rows]) for rows in tables)
    assert len(both) == 4 and both == pytest.approx((2 * of_wide + of_tall) / 3)
    with pytest.raises(CouplformerError, match="not in ResNet"):
        measure_locality(detector("test_resnet", {}), [wide])


@pytest.mark.parametrize("size", [(48, 80), (64, 64), (131, 23), (200, 333)])
def test_the_onnx_file_finds_the_detectors_objects_at_any_size(exported, size):
    model, file = exported
    images = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = model(images)
    found = onnx_form.OnnxDetector(file.SerializeToString(), CONFIG)(images, [size])
    assert len(expected[0]["boxes"]) > 3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_an_image_without_detections_gives_empty_arrays_and_the_file_describes_itself():
    model = saved.build(CONFIG).eval()
    model.roi_heads.box_predictor.cls_score.bias.data[0] = 3  # the background
    file, images = onnx_form.to_onnx(model), torch.randn(1, 3, 50, 70)
    onnx_form.describe(file, CONFIG)
    onnx.checker.check_model(file)
    session = onnx_export.open_session(file.SerializeToString())
    assert [output.name for output in session.get_outputs()] == ["boxes", "labels", "scores", "masks"]
    assert len(model(images)[0]["boxes"]) == 0
    assert [part.shape for part in session.run(None, {"images": images.numpy()})] == [(0, 4), (0,), (0,), (0, 28, 28)]

    _, labels, _, _ = session.run(None, {"images": images.numpy(), "min_score": np.array(0, np.float32)})
    model.roi_heads.score_thresh = 0
    assert sorted(labels + 1) == sorted(model(images)[0]["labels"].tolist()) and len(labels) == 10
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert (about["classes"], about["category_ids"]) == (CONFIG.classes, CONFIG.category_ids)
    assert Preprocessing.from_dict(about["preprocessing"]) == CONFIG.preprocessing


@pytest.mark.parametrize(
    ("name", "backbone", "masks"),
    [
        ("couplformer_micro", SMALL | {"stem": "conv", "position": "learned", "merge": "concat", "local": True}, False),
        ("couplformer_micro", SMALL | {"depths": [1, 1, 1, 1], "stem": "pooled", "attention": "full"}, True),
        ("test_vit", {"depth": 1}, False),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": (2, 1, 1, 1)}, False),
    ],
)
def test_other_backbones_pass_the_exports_check(name, backbone, masks):
    model = detector(name, backbone, masks=masks)
    file = onnx_form.to_onnx(model)
    assert ("masks" in [output.name for output in file.graph.output]) == masks
    assert max(onnx_form.differences(file, model, (48, 80)).values()) < 1e-4


@pytest.mark.parametrize("changed", ["box_predictor.bbox_pred", "box_predictor.cls_score", "mask_predictor"])
def test_the_exports_check_notices_a_wrong_box_score_or_mask(exported, changed):
    model, file = exported
    assert max(onnx_form.differences(file, model, (48, 80)).values()) < 1e-4
    other = detector()
    for weight in other.roi_heads.get_submodule(changed).parameters():
        weight.data *= 1.5
    assert max(onnx_form.differences(file, other, (48, 80)).values()) > onnx_form.TOLERANCE


def test_an_int8_detector_runs(exported):
    model, file = exported
    quantised = onnx_export.quantised(file)
    assert "MatMulInteger" in {node.op_type for node in quantised.graph.node}
    assert max(onnx_form.differences(quantised, model, (48, 80)).values()) < 1


def test_an_operator_that_onnx_lacks_is_named_and_nothing_is_printed(capfd):
    class Spectral(CoupledAttention):
        def attend(self, q, k, v, mask, dropout):
            return torch.fft.fft(v).real

    model = detector()
    model.backbone.body.stages[0].blocks[0].attn = Spectral(16, 2)
    with pytest.raises(CouplformerError, match="cannot be exported to ONNX.*fft"):
        onnx_form.to_onnx(model)
    assert capfd.readouterr().out == ""
