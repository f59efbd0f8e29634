"""A pretrained model without classes, in every task and command."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
from making import picture, train_here, weights
from masks import label_table, mask_folders
from shapes import coco_layout
from vits import NAME, register_vit

import couplformer
from couplformer import pretrained
from couplformer.errors import CouplformerError
from pipelines.runtime.config.loading import load_recipe

SMALL_HEADS = ["detection.channels=16", "detection.proposals=32", "detection.sampled_boxes=16"]
TASKS = {
    "classification": ("finetune", None, ["data.image_size=28"]),
    "multilabel": ("finetune", label_table, ["data.image_size=[14, 28]"]),
    "segmentation": ("segment", mask_folders, ["data.image_size=40", "data.ignore=255"]),
    "detection": ("coco-small", coco_layout, ["model=null", "data.image_size=[48, 64]", *SMALL_HEADS]),
}


@pytest.fixture(scope="module", autouse=True)
def _vit(tmp_path_factory):
    register_vit(tmp_path_factory.mktemp("vit") / "model.safetensors")


@pytest.fixture
def no_download(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: pytest.fail("it was downloaded"))


@pytest.mark.parametrize("task", TASKS)
def test_it_starts_each_task_whose_model_then_trains_further_and_exports(task, shards, tmp_path, cli):
    recipe, write_data, words = TASKS[task]
    (tmp_path / "data").mkdir()
    words = [*words, f"data.path={write_data(tmp_path / 'data') if write_data else shards}", f"storage={tmp_path}"]
    words += ["train.max_steps=2", "train.batch_size=4"]
    train_here(load_recipe(recipe, [*words, f"model.init={NAME}", "name=run", "train.freeze_backbone=true"]))
    prefix = "" if recipe == "finetune" else "backbone.body."
    start = timm.create_model(NAME, pretrained=True).state_dict()
    assert torch.equal(weights(tmp_path / "run")[f"{prefix}blocks.2.mlp.fc1.weight"], start["blocks.2.mlp.fc1.weight"])
    assert couplformer.Predictor(tmp_path / "run").embed(picture(size=(37, 53))).shape == (1, 32)
    train_here(load_recipe(recipe, [*words, f"model.init={tmp_path / 'run'}", "name=more"]))
    assert weights(tmp_path / "more").keys() == weights(tmp_path / "run").keys()
    if task != "multilabel":  # its graph is the classifier's
        status, _, errors = cli("export", tmp_path / "more", "--out", "model.onnx", "--pixels")
        assert status == 0, errors


def test_its_embeddings_are_timms_at_224_pixels_and_it_gives_no_label():
    predictor = couplformer.Predictor(NAME)
    image = picture(size=(224, 224))
    theirs = timm.create_model(NAME, pretrained=True, img_size=224).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": 224}, model=theirs))
    np.testing.assert_allclose(predictor.embed(image), theirs(transform(image)[None]).detach(), atol=1e-5)
    for call in (predictor, predictor.explain):
        with pytest.raises(CouplformerError, match="has no classes"):
            call(image)


def test_predict_writes_its_embeddings(cli):
    picture().save("image.png")
    assert cli("predict", NAME, "image.png", "--embeddings", "rows.parquet")[0] == 0
    [row] = pq.read_table("rows.parquet").to_pylist()
    np.testing.assert_allclose(row["embedding"], couplformer.Predictor(NAME).embed("image.png")[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("vit_small_patch14_dinov2.lvd142m", 224),
        ("vit_base_patch16_siglip_512.v2_webli", 512),
        ("vit_base_patch32_clip_224.openai", 224),
        ("convnextv2_atto.fcmae", 224),
    ],
)
def test_a_model_without_classes_is_described_before_its_download(name, side, no_download):
    config = pretrained.describe(name)
    assert (config.classes, config.arguments["num_classes"], config.preprocessing.size) == ([], 0, (side, side))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (f"evaluate {NAME} --data .", "has no classes"),
        (f"export {NAME} --out model.onnx", "has no classes"),
        (f"predict {NAME} image.png", "has no classes"),
        (f"predict {NAME} image.png --embeddings rows.parquet --out answers.csv", "has no classes"),
        (f"train finetune model.init={NAME} data.image_size=64", "multiples of 14; set 'data.image_size=[70, 70]'"),
        ("train finetune model.init=qwen3_vit_88m_enc.qwen3_5_0_8b", "use qwen3_vit_88m.qwen3_5_0_8b"),
        ("train segment model.init=hiera_tiny_224.mae", "cannot be a backbone for images of any size"),
    ],
)
def test_what_cannot_work_is_refused_before_the_download(words, cause, cli, no_download):
    picture().save("image.png")
    status, _, errors = cli(*words.split())
    assert status == 2 and cause in errors
