"""The segmenter, its batches and its tiles, without shards or runs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from masks import PAINT, scene
from PIL import Image

from couplformer import onnx_export, tiling
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.segmentation import onnx_form, tiles
from couplformer.tasks.segmentation.batches import IGNORED, SegmentationTraining
from couplformer.tasks.segmentation.model import Segmenter
from couplformer.tasks.segmentation.pixel_map import segment
from couplformer.training.optimisation import make_optimizers
from couplformer_settings.training import AugmentSettings, TrainSettings

PLAIN = Preprocessing((32, 32), (0.5,) * 3, (0.25,) * 3, interpolation="bilinear", fit="whole")
TINY = {"dim": 16, "depths": [1, 1, 1, 1], "heads": 2}
SAME_VALUES = np.arange(256, dtype=np.uint8)


@given(st.integers(1, 9000), st.integers(64, 2100))
def test_tiles_keep_each_pixel_once_and_away_from_their_edges(length, tile):
    spans = tiling.spans(length, tile)
    assert [span.kept_start for span in spans] == [0, *(span.kept_stop for span in spans[:-1])]
    assert spans[-1].kept_stop == length and (len(spans) == 1) == (length <= tile)
    for span in spans:
        assert span.stop - span.start <= tile and span.start % 32 == 0 and span.kept_start < span.kept_stop
        assert span.start == 0 or span.kept_start - span.start >= tile // 8
        assert span.stop == length or span.stop - span.kept_stop >= tile // 8


@pytest.mark.parametrize("short_side", [None, 100, 301])
@pytest.mark.parametrize("tile", [64, 4096])
def test_tiles_of_a_local_model_give_the_whole_images_answer(short_side, tile, monkeypatch):
    monkeypatch.setattr(tiles, "PIECE_LOGITS", 5000)
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 4, 5, padding=2)
    preprocessing = Preprocessing(**PLAIN.as_dict() | {"short_side": short_side})
    picture = Image.fromarray(scene(0, (230, 150))[0])
    whole = F.interpolate(model(torch.from_numpy(preprocessing(picture))[None]), (150, 230), mode="bilinear")
    answer = segment(model, preprocessing, picture, tile)
    np.testing.assert_allclose(answer.confidence, whole[0].softmax(0).amax(0).detach(), atol=1e-3)
    agreeing = answer.labels == whole[0].argmax(0).numpy()
    assert agreeing.mean() > 0.9995  # the rest are ties, which rounding decides


@settings(max_examples=25)
@given(st.integers(0, 1000), st.floats(0.3, 3), st.booleans(), st.booleans())
def test_the_image_and_its_mask_move_together(seed, scale, is_deep, is_shrunk):
    image, mask = scene(seed, (96, 80))
    mask *= 100  # an interpolated mask would gain values between these
    picture = Image.fromarray(image).resize((48, 40) if is_shrunk else (96, 80), Image.Resampling.BOX)
    preprocessing = PLAIN
    if is_deep:
        picture = np.asarray(picture).astype(np.uint16)
        preprocessing = Preprocessing(**PLAIN.as_dict() | {"depth": "integer", "bands": 3, "pixel_range": (0, 255)})
    transform = SegmentationTraining(preprocessing, SAME_VALUES, AugmentSettings(flip=True), (scale, scale), seed)
    batch = transform([picture] * 4, [mask] * 4, np.arange(4))
    masks = batch["masks"].numpy()
    images = batch["images"].numpy().astype(float)
    assert set(np.unique(masks)) <= {0, 100, 200, IGNORED}
    nearest_paint = np.linalg.norm(images[..., None, :] - PAINT, axis=-1).argmin(-1)
    assert (100 * nearest_paint == masks)[masks != IGNORED].mean() > 0.9
    assert (abs(images[masks == IGNORED] - 127.5) < 1).all()  # the padding has the mean colour


def test_a_crop_depends_only_on_its_position():
    image, mask = scene(1)
    transform = SegmentationTraining(PLAIN, SAME_VALUES, AugmentSettings(flip=True, color_jitter=0.4), (0.5, 2), 0)
    both = transform([Image.fromarray(image)] * 2, [mask] * 2, np.array([6, 7]))
    alone = transform([Image.fromarray(image)], [mask], np.array([7]))
    assert all(torch.equal(both[key][1:], alone[key]) and not torch.equal(*both[key]) for key in both)


@pytest.mark.parametrize(
    ("name", "arguments", "head"),
    [
        ("couplformer_micro", TINY, "upernet"),
        ("resnet10t", {"channels": (8, 8, 16, 16), "in_chans": 5}, "light"),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 8, "depths": (2, 1, 1, 1), "num_heads": (1,) * 4}, "light"),
    ],
)
def test_any_backbone_segments_any_size_and_every_weight_learns(name, arguments, head):
    model = Segmenter(name, arguments, 3, head, 16)
    model.freeze_unused()
    outputs = model(torch.randn(2, arguments.get("in_chans", 3), 37, 70), True)
    assert [logits.shape for logits in outputs] == [(2, 3, 37, 70)] * (2 if head == "upernet" else 1)
    sum(logits.square().sum() for logits in outputs).backward()
    assert [key for key, one in model.named_parameters() if one.requires_grad and one.grad is None] == []


@pytest.mark.parametrize(
    ("name", "arguments", "share"),
    [("couplformer_micro", TINY, 0.1), ("vit_tiny_patch16_224", {"embed_dim": 12, "depth": 3}, 0.01)],
)
def test_a_plain_vit_learns_more_slowly_than_other_backbones(name, arguments, share):
    model = Segmenter(name, arguments, 3, "light", 16)
    [optimizer] = make_optimizers(model, TrainSettings(layer_decay=0.1))
    shares = {one: group["lr_scale"] for group in optimizer.param_groups for one in group["params"]}
    assert shares[next(model.backbone.body.parameters())] == pytest.approx(share)
    assert shares[model.classifier.weight] == 1


def test_upernet_exports_for_any_size():
    arguments = TINY | {"attention": ["coupled", "coupled", "full", "full"], "offset_bias": 3, "value_conv": 3}
    model = Segmenter("couplformer_micro", arguments, 3, "upernet", 16).eval()
    differences = onnx_export.differences(onnx_form.to_onnx(model, 3), model, (64, 96))
    assert len(differences) == 4 and max(differences.values()) < onnx_form.TOLERANCE


def test_upernet_has_the_published_size():
    with torch.device("meta"):
        model = Segmenter("swin_tiny_patch4_window7_224", {}, 150, "upernet", 512)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == 60
