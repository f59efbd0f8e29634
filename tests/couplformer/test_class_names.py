"""ImageNet's classes in words, matched by their ids."""

import json

import pytest
import timm
import torch
from making import class_folders
from timm.data import ImageNetInfo

from couplformer import pretrained, saved
from couplformer.class_names import in_words
from couplformer.tasks.classification.distillation import teachers_columns
from couplformer.transfer import starting_weights

IDS = ImageNetInfo().label_names()
ROBIN, BIRD_CRANE, MACHINE_CRANE = "n01558993", "n02012849", "n03126707"


def test_every_class_of_every_imagenet_has_a_name_of_its_own():
    subsets = ("1k", "12k", "22k", "21k-goog", "21k-miil", "22k-ms")
    ids = {wnid for subset in subsets for wnid in ImageNetInfo(f"imagenet-{subset}").label_names()}
    words = {in_words(wnid).casefold() for wnid in ids}
    assert len(words) == len(ids) and not words & ids
    assert [in_words(name) for name in (ROBIN, BIRD_CRANE, "n99999999")] == ["robin", "crane (n02012849)", "n99999999"]


@pytest.fixture
def bird_model(monkeypatch):
    """Stands in for the pretrained `test_resnet`, and always answers with the bird that is called a crane."""

    def load(model, **_):
        for weight in model.parameters():
            weight.data.normal_(std=0.01)
        model.fc.bias.data[IDS.index(BIRD_CRANE)] = 100

    monkeypatch.setattr(timm.models._builder, "load_pretrained", load)
    return pretrained.load_pretrained("test_resnet")


def test_answers_are_words_and_folders_match_by_id_also_for_a_model_stored_with_ids(bird_model, cli, tmp_path):
    class_folders(tmp_path / "set/test", 2, [ROBIN, BIRD_CRANE, MACHINE_CRANE, "tench"])
    answer = json.loads(cli("predict", "test_resnet", f"set/test/{ROBIN}/0.png", "--json")[1])[0]
    assert answer["label"] == "crane (n02012849)"
    (tmp_path / "old").mkdir()
    with_ids = saved.ModelConfig("test_resnet", {}, bird_model.config.preprocessing, IDS)
    for name, content in saved.model_files(bird_model, with_ids).items():
        (tmp_path / "old" / name).write_bytes(content)
    for model in ("test_resnet", "old"):
        assert json.loads(cli("evaluate", model, "--data", "set", "--json")[1])["top1"] == 25


def test_a_head_keeps_the_rows_of_ids_and_not_of_words_that_happen_to_be_imagenets(bird_model):
    classes = [MACHINE_CRANE, "mouse", BIRD_CRANE]
    config = saved.ModelConfig("test_resnet", {"num_classes": 3}, bird_model.config.preprocessing, classes)
    rows = starting_weights(bird_model, saved.build(config), config)["fc.weight"]
    cranes = [IDS.index(MACHINE_CRANE), IDS.index(BIRD_CRANE)]
    assert torch.equal(rows[[0, 2]], bird_model.fc.weight[cranes])
    assert torch.equal(rows[1], rows[[0, 2]].mean(0))
    assert teachers_columns(classes[::2], bird_model.config.classes).tolist() == cranes
