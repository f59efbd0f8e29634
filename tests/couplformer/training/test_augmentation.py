import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from making import picture
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import Classification
from couplformer.training import cropping, draws
from couplformer.training.augmentation import TrainingTransform
from couplformer_settings.training import AugmentSettings

PREPROCESSING = Preprocessing((16, 16), (0.5,) * 3, (0.25,) * 3)
PICTURES = [picture((10 * number, 128, 200), seed=number) for number in range(25)]
SWITCHES = ["crop", "flip", "auto_augment", "rand_augment", "color_jitter", "erase", "mixup", "cutmix"]


def augmented(pictures=PICTURES, part=slice(None), seed=0, **switches):
    transform = TrainingTransform(AugmentSettings(**{"crop": False, "flip": False} | switches), PREPROCESSING, seed)
    numbers = np.arange(len(pictures))[part]
    return transform(pictures[part], numbers, numbers + 100)


def test_with_everything_off_images_pass_unchanged():
    assert np.array_equal(augmented()["images"], np.stack(PICTURES))


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_acts_and_depends_only_on_seed_and_position(switch):
    whole = augmented(**{switch: True})["images"]
    assert not torch.equal(whole, augmented()["images"])
    assert not torch.equal(whole, augmented(seed=1, **{switch: True})["images"])
    parts = [augmented(part=part, **{switch: True})["images"] for part in (slice(10), slice(10, None))]
    assert torch.equal(whole, torch.cat(parts))


@pytest.mark.parametrize("switch", SWITCHES[2:5])
def test_a_policy_applies_the_same_change_whatever_came_before(switch):
    before = [Image.fromarray(image) for image in augmented(crop=True, flip=True)["images"].numpy()]
    together = augmented(crop=True, flip=True, **{switch: True})["images"]
    assert torch.equal(together, augmented(before, **{switch: True})["images"])


def test_erasing_and_mixing_are_unchanged_by_the_other_switches():
    others = dict.fromkeys(SWITCHES[:5], True)
    before = [Image.fromarray(image) for image in augmented(**others)["images"].numpy()]
    late = {"erase": 0.5, "mixup": True, "cutmix": True}
    torch.testing.assert_close(augmented(**others, **late), augmented(before, **late), rtol=0, atol=0)


def test_the_global_generators_are_left_as_they_were():
    def next_draws(action):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        action()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert next_draws(lambda: augmented(auto_augment=True, rand_augment=True)) == next_draws(lambda: None)


@given(st.integers(1, 9), st.sampled_from(["mixup", "cutmix"]), st.integers(0, 99))
def test_a_mixed_labels_weight_is_its_share_of_the_pixels(count, kind, seed):
    greys = np.array([255 * (number % 2) for number in range(count)])
    batch = augmented([Image.new("RGB", (16, 16), (grey,) * 3) for grey in greys.tolist()], seed=seed, **{kind: True})
    weights = batch["weights"].numpy()
    expected = weights * greys + (1 - weights) * greys[batch["other_labels"].numpy()]
    assert batch["images"].float().mean((1, 2, 3)).tolist() == pytest.approx(expected.tolist(), abs=0.51)


def test_the_loss_of_a_mixed_batch_is_that_of_soft_targets():
    batch, model = augmented(cutmix=True), torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 25))
    task, weights = Classification(model, PREPROCESSING, label_smoothing=0.1), batch["weights"][:, None]
    targets = weights * F.one_hot(batch["labels"], 25) + (1 - weights) * F.one_hot(batch["other_labels"], 25)
    expected = F.cross_entropy(task.logits(batch["images"]), targets, label_smoothing=0.1, reduction="sum")
    torch.testing.assert_close(task.loss(model, batch), expected)


def test_a_shift_is_a_crop_of_the_padded_picture():
    padded = np.pad(PICTURES[0], ((4, 4), (4, 4), (0, 0)))
    assert np.array_equal(cropping.shifted(PICTURES[0], 4, [0.0, 0.999]), padded[8:, :16])


def test_resized_crops_are_distributed_as_torchvisions_and_resampled_as_pillows():
    image, drawn = picture(size=(120, 90)), draws.uniforms(0, "crop", np.arange(3000), cropping.CROP_DRAWS).tolist()
    boxes = np.array([cropping.crop_box(image.size, 1, 0.08, row) for row in drawn])
    torch.manual_seed(0)
    theirs = np.array([RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in drawn])[:, [1, 0, 3, 2]]
    ours = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    assert np.abs(ours.mean(0) - theirs.mean(0)).max() < 2 and np.abs(ours.std(0) - theirs.std(0)).max() < 2
    expected = image.crop(tuple(boxes[0])).resize((40, 40), Image.Resampling.BICUBIC)
    assert np.abs(np.int16(cropping.resized_crop(image, (40, 40), 0.08, drawn[0])) - np.int16(expected)).max() <= 2


def test_streams_are_uniform_and_independent():
    streams = [(0, "crop"), (0, "flip"), (1, "crop")]
    columns = np.hstack([draws.uniforms(seed, name, np.arange(20_000), 2) for seed, name in streams])
    assert np.abs(columns.mean(0) - 0.5).max() < 0.01
    assert np.abs(np.corrcoef(np.hstack([columns[1:], columns[:-1]]).T) - np.eye(12)).max() < 0.03
