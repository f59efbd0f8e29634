import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.detection import Detection, average_precision
from couplformer.tasks.detection.batches import DetectionTraining
from couplformer.tasks.detection.model import Detector, Pyramid
from couplformer.training import optimisation
from couplformer_settings.training import TrainSettings

SMALL = {"dim": 16, "depths": [1, 1, 1, 1], "heads": 2}
HEADS = {"channels": 8, "proposals": 16, "sampled_boxes": 8}
WITHIN = Preprocessing((48, 80), (0.5,) * 3, (0.25,) * 3, interpolation="bilinear", fit="within")


def white_box(box=(10, 5, 20, 30), size=(90, 60)):
    (x, y, width, height), mask = box, np.zeros(size[::-1], np.uint8, order="F")
    mask[y : y + height, x : x + width] = 1
    one = {"label": 0, "box": list(box), "area": width * height, "crowd": False}
    one["mask"] = rle.encode(mask)["counts"].decode()
    truth = {"image_id": 1, "width": size[0], "height": size[1], "objects": [one]}
    return Image.fromarray(mask * 255).convert("RGB"), truth


@pytest.mark.parametrize("arguments", [SMALL, SMALL | {"stem": "conv", "position": "learned", "merge": "concat"}, {}])
@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(1, 128), st.integers(1, 128)), min_size=2, max_size=2))
def test_an_images_features_do_not_depend_on_its_batch(arguments, sizes):
    torch.manual_seed(0)
    backbone, images = Pyramid("couplformer_micro", arguments, 8).eval(), torch.randn(2, 3, 128, 192)
    together = backbone.features(images, sizes)
    for number, (height, width) in enumerate(sizes):
        image = images[number : number + 1, :, :height, :width]
        padded = torch.nn.functional.pad(image, (0, -width % 64, 0, -height % 64))
        for alone, level in zip(backbone.features(padded, [(height, width)]), together, strict=True):
            torch.testing.assert_close(
                level[number, :, : alone.shape[2], : alone.shape[3]], alone[0], atol=1e-4, rtol=0
            )
        unpadded = backbone.body.forward_intermediates(image, intermediates_only=True)[0][0]
        own = together[0][number, :, : unpadded.shape[1], : unpadded.shape[2]]
        torch.testing.assert_close(own, unpadded, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("couplformer_micro", SMALL),
        ("test_resnet", {}),
        ("test_efficientnet", {}),
        ("test_vit", {}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": (2, 1, 1, 1)}),
    ],
)
def test_any_backbone_trains_every_parameter_also_on_empty_images(name, arguments):
    model = Detector(name, arguments, 2, **HEADS)
    model.freeze_unused()
    picture, truth = white_box()
    for truths in ([truth, truth | {"objects": []}], [truth | {"objects": []}] * 2):
        model.zero_grad()
        batch = DetectionTraining(WITHIN, 0, 0.6, True, True)([picture] * 2, truths, np.arange(2))
        (loss := Detection(model, WITHIN).loss_with_parts(model, batch).total).backward()
        assert loss.isfinite() and all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert sum(p.requires_grad for p in model.backbone.body.parameters()) > 10


def test_the_task_tells_the_backbone_each_images_size():
    model, seen = Detector("couplformer_micro", SMALL, 1, **HEADS), []
    model.backbone.norms[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, :, :12, :18]))
    (wide, one), (tall, other) = white_box(), white_box(size=(60, 90))
    for pictures, truths in (([wide], [one]), ([wide, tall], [one, other])):
        batch = DetectionTraining(WITHIN, 0, 1, False, True)(pictures, truths, np.arange(len(truths)))
        Detection(model, WITHIN).loss_with_parts(model, batch)
    torch.testing.assert_close(*seen, atol=1e-4, rtol=0)


def test_anchors_stay_exact_under_autocast():
    model, anchors = Detector("couplformer_micro", SMALL, 1, **HEADS), []
    model.rpn.anchor_generator.register_forward_hook(lambda *call: anchors.append(call[2][0]))
    target = {"boxes": torch.tensor([[1201.0, 8, 1204, 12]]), "labels": torch.tensor([1])}
    for is_on in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            losses = model(torch.zeros(1, 3, 32, 1333), None, [target | {"masks": torch.ones(1, 32, 1333).byte()}])
    assert torch.equal(*anchors) and all(loss.isfinite() for loss in losses.values())


@given(st.integers(0, 999))
def test_boxes_and_masks_follow_the_image_through_scaling_and_flipping(position):
    picture, truth = white_box()
    truth["objects"].append(truth["objects"][0] | {"crowd": True})
    batch = DetectionTraining(WITHIN, 0, 0.6, True, True)([picture], [truth], np.array([position]))
    white, (mask,), (box,) = batch["images"][0][..., 0] >= 128, batch["masks"][0], batch["boxes"][0]
    rows, columns = white.numpy().nonzero()
    assert 29 <= white.shape[0] <= 48 and (white != mask).sum() <= 4
    assert box.tolist() == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.75)


def test_no_detections_score_zero_and_a_crowd_is_ignored():
    _, truth = white_box()
    crowd = white_box((50, 0, 40, 60))[1]["objects"][0] | {"crowd": True}
    in_crowd = white_box((60, 10, 9, 9))[1]["objects"][0] | {"score": 0.9}
    truth["objects"].append(crowd)
    assert set(average_precision.score([(truth, [])], masks=True).values()) == {0}
    scores = average_precision.score([(truth, [in_crowd, truth["objects"][0] | {"score": 0.5}])], masks=True)
    assert scores["box_ap"] == scores["mask_ap"] == pytest.approx(1) and "box_ap_large" not in scores


def test_the_rate_drops_tenfold_after_27_and_33_of_36_epochs():
    recipe = TrainSettings(epochs=36, lr=1, warmup_steps=500, lr_drops=[0.75, 0.916667])
    steps = [249, 27 * 7330 - 1, 27 * 7330, 33 * 7330 - 1, 33 * 7330]
    assert [optimisation.learning_rate(recipe, step, 7330) for step in steps] == [0.5, 1, 0.1, 0.1, 0.01]


@pytest.mark.parametrize("masks", [False, True])
def test_muon_leaves_a_detectors_outputs_to_adamw(masks):
    model = Detector("couplformer_micro", {"dim": 16, "depths": 1}, 3, masks=masks, channels=16)
    muon = optimisation.make_optimizers(model, TrainSettings(optimizer="muon"))[1]
    taken = {weight for group in muon.param_groups for weight in group["params"]}
    names = [name for name, weight in model.named_parameters() if weight in taken]
    assert "roi_heads.box_head.fc6.weight" in names
    assert not [name for name in names if any(output in name for output in ("logits", "bbox_pred", "cls_score"))]


def test_a_perfect_detector_of_300_objects_scores_1_and_its_results_name_the_file():
    boxes = [[10.0 * (place % 20), 10.0 * (place // 20), 8, 8] for place in range(300)]
    objects = [{"label": 0, "box": box, "area": 64, "crowd": False} for box in boxes]
    truth = {"image_id": 1, "source": "plates/a.png", "width": 200, "height": 200, "objects": objects}
    images = [(truth, [{"label": 0, "box": box, "score": 0.9} for box in boxes])]
    assert average_precision.score(images, masks=False)["box_ap"] == pytest.approx(1)
    assert average_precision.results_file(images, [1])[0]["file_name"] == "plates/a.png"
