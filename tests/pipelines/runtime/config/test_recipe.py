import re
import runpy

import pytest
import timm
from making import ROOT

from couplformer.benchmark.counting import multiply_adds
from couplformer.models.attention import CoupledAttention
from couplformer_settings.keys import Settings, declared_keys, key
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.config.messages import checked
from pipelines.runtime.config.yaml_files import SHIPPED
from pipelines.runtime.errors import UsageError
from pipelines.runtime.training.plan import check_model


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*.yaml")), ids=lambda file: file.stem)
def test_shipped_recipes_are_valid(file):
    recipe = load_recipe(file.stem)
    check_model(recipe)
    assert recipe.name == file.stem


def test_the_manuals_reference_of_keys_is_current():
    page = ROOT / "docs/reference/keys.md"
    generated = runpy.run_path(str(page.with_suffix(".py")))["page"]()
    assert page.read_text(encoding="utf-8") == generated, "run: python docs/reference/keys.py"


def test_overrides_are_typed():
    overrides = ["train.lr=3e-4", "data.image_size=[24, 48]", "name=007", "mlflow.tags.a.b=1.10", "augment.crop=off"]
    recipe = load_recipe("quickstart", [*overrides, "model.drop_rate=1e-1"])
    assert (recipe.train.lr, recipe.data.image_size, recipe.name) == (3e-4, (24, 48), "007")
    assert recipe.mlflow.tags == {"a.b": "1.10"} and recipe.augment.crop is False
    assert recipe.model.arguments == {"drop_rate": 0.1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "train.epoch is not a known key. Did you mean train.epochs?"),
        ("trian.lr=3", "Did you mean train.lr?"),
        ("lr=3", "Did you mean train.lr?"),
        ("train.learning_rate=3", "Did you mean train.lr?"),
        ("sead=3", "Did you mean seed?"),
        ("train.epochs=many", "train.epochs='many': should be a valid integer"),
        ("train.lr=-1", "greater than 0"),
        ("train.lr=.nan", "finite"),
        ("seed.x=1", "seed="),
        ("name=../elsewhere", "one folder name"),
        ("train.backend=native", "should be 'auto'"),
        ("epochs", "not of the form key=value"),
        ("train.lr=[", "not valid YAML"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load_recipe("quickstart", [override])


def test_a_key_given_twice_in_a_file_is_refused(tmp_path):
    (tmp_path / "mine.yaml").write_text("data: {path: digits}\ntrain: {lr: 1}\ntrain: {epochs: 1}")
    with pytest.raises(UsageError, match="train is given twice"):
        load_recipe(str(tmp_path / "mine.yaml"))


def test_a_runs_name_shows_what_was_changed():
    def name(*overrides):
        return load_recipe("quickstart", overrides).name

    assert name("seed=1") == "quickstart-seed=1"
    assert name("seed=0", "ray.workers=2", "storage=x", "train.micro_batch_size=2") == "quickstart"
    assert name("train.lr=1e-2", "seed=1") == name("seed=1", "train.lr=0.01")
    assert {name(f"data.path={path}") for path in ("photos", "photos/", "./photos")} == {"quickstart-data.path=photos"}
    assert name("data.path=a/x") != name("data.path=b/x") and "/" not in name("data.path=a/x")


def test_a_recipe_extends_another(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: cifar10\nname: base\ntrain.lr: 0.5")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nmodel: {name: resnet18}\ntrain: {epochs: 3}")
    recipe = load_recipe(str(tmp_path / "mine.yaml"))
    assert (recipe.name, recipe.model.arguments) == ("mine", {})
    assert (recipe.train.epochs, recipe.train.lr, recipe.train.weight_decay) == (3, 0.5, 0.03)
    (tmp_path / "base.yaml").write_text("extends: mine.yaml")
    with pytest.raises(UsageError, match="circle"):
        load_recipe(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize("peer", ["", "-vit", "-swin"])
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("cifar10", (3e-4, 0.03, 128, 200, 5)),
        ("cifar100", (3e-4, 0.03, 128, 200, 5)),
        ("imagenet", (1e-3, 0.05, 1024, 300, 20)),
    ],
)
def test_the_published_values_hold_for_each_model(name, published, peer):
    recipe = load_recipe(name + peer)
    train = recipe.train
    assert (train.lr, train.weight_decay, train.batch_size, train.epochs, train.warmup_epochs) == published
    assert (recipe.augment, train.optimizer) == (load_recipe(name).augment, "adamw")


def test_a_model_of_another_family_drops_the_files_arguments():
    assert load_recipe("imagenet", ["model.name=couplformer_small"]).model.arguments["scale"] == "paper"
    assert load_recipe("imagenet", ["model.name=resnet18", "model.drop_rate=0.1"]).model.arguments == {"drop_rate": 0.1}


@pytest.mark.parametrize("name", ["cifar10-fast", "cifar10-long"])
def test_our_own_recipes_are_mostly_coupled_attention(name):
    model = timm.create_model("couplformer_micro", **load_recipe(name).model.arguments).eval()
    blocks, whole = [block for stage in model.stages for block in stage.blocks], multiply_adds(model, (3, 32, 32))
    for stage in model.stages:
        del stage.blocks[:]
    assert all(type(block.attn) is CoupledAttention for block in blocks)
    assert multiply_adds(model, (3, 32, 32)) < whole / 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.checkpoint_path=x", "cannot set model.checkpoint_path"),
        ("augment.rand_augment=strong", "one of timm's strings"),
    ],
)
def test_what_timm_must_not_be_given_is_refused(cli, override, message):
    status, _, error = cli("train", override)
    assert status == 2 and message in error


def test_true_is_an_augmentations_usual_strength():
    augment = load_recipe("quickstart", ["augment.mixup=true", "augment.erase=true", "augment.cutmix=false"]).augment
    assert (augment.mixup, augment.erase, augment.cutmix) == (0.8, 0.25, 0)


def test_a_recipe_file_that_names_the_back_end_native_still_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: quickstart\ntrain: {backend: native}")
    assert load_recipe(str(tmp_path / "mine.yaml")).train.backend == "auto"


def test_a_field_is_all_that_declares_a_key():
    class Section(Settings):
        speed: int = key(1, "How fast.", operational=True, ge=1)
        masks: bool = key(False, "Whether to.", tasks=("detection",))

    class Schema(Settings):
        part: Section = key(Section(), "A section.", tasks=("segmentation",))

    traits = {name: traits for name, _, traits in declared_keys(Schema)}
    assert traits["part.speed"].operational and traits["part.speed"].applies_to("segmentation")
    assert not traits["part.masks"].operational and not traits["part.masks"].applies_to("segmentation")
    with pytest.raises(UsageError, match="Did you mean part.speed"):
        checked(Schema, {"part": {"sped": 2}})
