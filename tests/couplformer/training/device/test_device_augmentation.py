"""The batched form against the per-image one, which runs Pillow, timm and torchvision."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from making import encoded
from PIL import ExifTags, Image, ImageFilter
from scipy.stats import ks_2samp
from timm.data import auto_augment
from torch._subclasses import FakeTensorMode
from torchvision.transforms import v2

from couplformer.preprocessing import Preprocessing
from couplformer.training.augmentation import TrainingTransform
from couplformer.training.device import assembly, jpeg
from couplformer.training.device.assembly import AssembledBatches, assemble
from couplformer.training.device.kit import KitTransform
from couplformer.training.device.operators import OPERATORS
from couplformer.training.device.policies import NEAREST, in_timms_terms, translated
from couplformer_settings.training import AugmentSettings
from data_prep.images import decode

CPU = torch.device("cpu")
SIZE = (36, 44)
FILL = (120, 110, 100)
PREPROCESSING = Preprocessing(SIZE, (0.48, 0.45, 0.4), (0.23, 0.22, 0.22))
KEEPING = jpeg.KeepingJpegs(decode, SIZE)
EVERYTHING = {"auto_augment": "imagenet", "rand_augment": True, "erase": 0.25, "mixup": 0.8, "cutmix": 1.0}


def scene(seed, size=SIZE):
    """Smooth patches of colour with some grain, within a range of levels that differs by seed."""
    random = np.random.default_rng(seed)
    low, high = random.integers(0, 80), random.integers(120, 256)
    patches = Image.fromarray(random.integers(low, high, (5, 6, 3), dtype=np.uint8)).resize(size[::-1])
    return Image.fromarray((np.array(patches) + random.integers(-6, 7, (*size, 3))).clip(0, 255).astype(np.uint8))


PICTURES = [*map(scene, range(6)), Image.new("RGB", SIZE[::-1], (9, 200, 255))]
FILES = [encoded(scene(seed, (60 + seed % 50, 90)), "JPEG") for seed in range(101)]


def batched(notes):
    operator, _ = translated(notes[0], SIZE, FILL)
    arguments = np.array([translated(note, SIZE, FILL)[1] for note in notes])
    images = torch.from_numpy(np.stack(PICTURES)).permute(0, 3, 1, 2).contiguous()
    return OPERATORS[operator](images, torch.from_numpy(arguments)).permute(0, 2, 3, 1).numpy().astype(int)


def both(files, device=CPU, part=slice(None), **switches):
    settings = AugmentSettings(**{"crop": "resized", "flip": True} | switches)
    numbers = np.arange(len(files))[part]
    host = TrainingTransform(settings, PREPROCESSING, 5)(map(decode, files[part]), numbers, numbers + 100)
    transform = pickle.loads(pickle.dumps(KitTransform(settings, PREPROCESSING, 5)))  # as a spawned loader gets it
    return host, assemble(transform(map(KEEPING, files[part]), numbers, numbers + 100), device)


def timms(name, resample):
    """Apply one of timm's operations at a different strength to each picture, in both forms."""
    function, level = auto_augment.NAME_TO_OP[name], auto_augment.LEVEL_TO_ARG[name]
    values = [level(m, {"translate_const": 15}) if level else () for m in (0, 1.3, 3.7, 5.1, 8.9, 10, 6.2)]
    expected = [function(one, *v, resample=resample, fillcolor=FILL) for one, v in zip(PICTURES, values, strict=True)]
    return abs(batched([(function.__name__, sum(value), resample) for value in values]) - np.stack(expected))


WARPS = [name for name in auto_augment.NAME_TO_OP if name.startswith(("Shear", "Translate", "Rotate"))]


@pytest.mark.parametrize("name", [name for name in auto_augment.NAME_TO_OP if "Blur" not in name])
def test_each_of_timms_operations_is_exact_without_interpolation(name):
    assert timms(name, NEAREST).max() == 0


@pytest.mark.parametrize("name", WARPS)
def test_interpolating_warps_are_close(name):
    assert timms(name, Image.Resampling.BILINEAR).max() <= 1
    assert timms(name, Image.Resampling.BICUBIC).mean() < 0.5


def test_the_blur_is_pillows():
    radii = [0.1, 0.5, 0.9, 1.3, 1.6, 2, 1]
    expected = [one.filter(ImageFilter.GaussianBlur(radius)) for one, radius in zip(PICTURES, radii, strict=True)]
    assert abs(batched([("gaussian_blur", radius, NEAREST) for radius in radii]) - np.stack(expected)).max() <= 2


@pytest.mark.parametrize("name", v2.AutoAugment._AUGMENTATION_SPACE)
def test_each_of_torchvisions_operations_is_exact_at_every_strength(name):
    policy = v2.AutoAugment(fill=FILL)
    strengths, is_signed = policy._AUGMENTATION_SPACE[name]
    magnitudes = [0.0] if strengths(10, *SIZE) is None else strengths(10, *SIZE).tolist()
    for magnitude in magnitudes + [-one for one in magnitudes if is_signed]:
        apply = policy._apply_image_or_video_transform
        expected = [apply(one, name, magnitude, policy.interpolation, policy._fill) for one in PICTURES]
        note = (*in_timms_terms(name, magnitude), NEAREST)
        assert np.array_equal(batched([note] * len(PICTURES)), np.stack(expected)), magnitude


@pytest.mark.parametrize(
    "switches",
    [
        {"crop": "pad", "auto_augment": "cifar10", "color_jitter": 0.4, "mixup": 0.8, "cutmix": 1.0},
        {"auto_augment": "imagenet", "mixup": 0.8, "mix_probability": 0.5},
        {"crop": False, "flip": False, "auto_augment": "svhn"},
    ],
)
def test_from_the_same_crops_a_batch_is_the_same_bit_for_bit(switches):
    host, device = both([encoded(scene(seed)) for seed in range(101)], **switches)
    torch.testing.assert_close(device, host, rtol=0, atol=0)


@pytest.mark.parametrize("rand_augment", [True, "rand-m7-n3-mstd101", "rand-t3aw-p1"])
def test_from_jpegs_each_image_gets_the_same_draws(rand_augment):
    host, device = both(FILES, **EVERYTHING | {"rand_augment": rand_augment, "erase": 0})
    expected, images = host.pop("images").float(), device.pop("images").float()
    torch.testing.assert_close(device, host, rtol=0, atol=0)
    errors = (images - expected).abs().mean((1, 2, 3))
    # Solarising and posterising can turn one level of rounding into a hundred.
    assert errors.median() < 1 and errors.max() < (images - expected.roll(2, 0)).abs().mean() / 3
    assert abs(images.mean() - expected.mean()) < 0.2 and abs(images.std() - expected.std()) < 0.2


def test_erasing_fills_the_same_rectangles_with_noise_of_the_same_distribution():
    black = [encoded(Image.new("RGB", SIZE[::-1]))] * 200
    host, device = (batch["images"].float() for batch in both(black, erase=0.7))
    assert (host.any(3) != device.any(3)).float().mean() < 1e-4  # a pixel of noise may be black
    noises = [images[images.any(3)] for images in (host, device)]
    assert all(ks_2samp(*(noise[:, channel] for noise in noises)).statistic < 0.015 for channel in range(3))
    assert len(device.flatten(1).sum(1).unique()) > 100


def test_a_batch_does_not_depend_on_how_it_is_split_among_ranks():
    parts = [both(FILES[:41], part=part, **EVERYTHING)[1]["images"] for part in (slice(14), slice(14, None))]
    assert torch.equal(both(FILES[:41], **EVERYTHING)[1]["images"], torch.cat(parts))


def test_files_that_nvjpeg_would_get_wrong_are_decoded_by_the_loader():
    picture, turned = scene(0, (50, 70)), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    kept = [encoded(picture, "JPEG"), encoded(picture.convert("L"), "JPEG"), encoded(picture, "JPEG", subsampling=0)]
    others = [
        encoded(picture, "JPEG", exif=turned),
        encoded(picture.convert("CMYK"), "JPEG"),
        encoded(picture, "JPEG", progressive=True),
        encoded(picture, "JPEG", keep_rgb=True),
        encoded(scene(0, (40, 900)), "JPEG"),
        encoded(picture.convert("RGBA")),
        encoded(picture, "WEBP"),
    ]
    files = [others[0], *kept, *others[1:]]
    assert [file for file in files if isinstance(KEEPING(file), jpeg.Jpeg)] == kept
    host, device = both(files)
    assert (host["images"].int() - device["images"]).abs().max() <= 1


def test_a_batch_that_torchvision_refuses_is_decoded_by_pillow(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Unknown chroma subsampling")

    expected = both(FILES[:4])[1]
    monkeypatch.setattr("torchvision.io.decode_jpeg", refuse)
    with pytest.warns(UserWarning, match="Unknown chroma subsampling"):
        assert (both(FILES[:4])[1]["images"].int() - expected["images"]).abs().max() <= 1


def test_on_a_gpu_every_tensor_is_on_the_device_and_none_is_read_back(monkeypatch):
    """Fake tensors refuse both mistakes."""
    numbers = np.arange(60)
    switches = EVERYTHING | {"rand_augment": "rand-t3aw-n4", "color_jitter": 0.4}
    transform = KitTransform(AugmentSettings(crop="resized", **switches), PREPROCESSING, 0)
    kit = transform([*map(KEEPING, FILES[:59]), scene(0)], numbers, numbers)
    assert {call.operator for call in kit.calls} == set(OPERATORS) - {"warp_bilinear"}

    def decode_all(files, device):
        return [torch.empty(3, 120, 90, dtype=torch.uint8, device=device) for _ in files]

    monkeypatch.setattr(jpeg, "decode_all", decode_all)
    generator = torch.Generator()
    monkeypatch.setattr(assembly, "torch", SimpleNamespace(**vars(torch) | {"Generator": lambda _: generator}))
    with FakeTensorMode(allow_non_fake_inputs=True):
        batch = assemble(kit, torch.device("cuda:0"))
    assert {tensor.device.type for tensor in batch.values()} == {"cuda"} and batch["images"].shape == (60, *SIZE, 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_batches_are_assembled_ahead_and_arrive_in_order(device):
    settings = AugmentSettings(crop="resized", flip=True, **EVERYTHING | {"erase": 0})

    class Steps:
        steps_per_epoch = 5

        def __init__(self, transform, decoder):
            self.transform, self.decoder = transform(settings, PREPROCESSING, 0), decoder

        def between(self, start, stop):
            for numbers in np.arange(100).reshape(5, 20)[start:stop]:
                yield self.transform([self.decoder(FILES[number]) for number in numbers], numbers, numbers)

    batches = AssembledBatches(Steps(KitTransform, KEEPING), torch.device(device)).between(1, 5)
    for batch, expected in zip(batches, Steps(TrainingTransform, decode).between(1, 5), strict=True):
        assert torch.equal(batch["labels"].cpu(), expected["labels"])
        assert (batch["images"].cpu().float() - expected["images"]).abs().mean() < 5  # nvJPEG upsamples otherwise
