"""What a release made public stays importable under the same name. docs/contributing/architecture.md lists these."""

import pkgutil

import pytest
import timm
import torch

import couplformer
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, model_files

RELEASED = {
    "couplformer": "Couplformer CouplformerError analysis coupled_attention load optimize_for_inference",
    "couplformer.analysis": "Locality attention_maps coupled_locality dense_locality measure_locality",
    "couplformer.models.attention": "GridAttention coupled_maps mix",
    "couplformer.preprocessing": "Preprocessing",
    "couplformer.saved": "ModelConfig ModelConfig.decide model_files",
    "couplformer.tasks.detection": "Detection Detection.detect",
}


@pytest.mark.parametrize("name", [f"{module}:{name}" for module, names in RELEASED.items() for name in names.split()])
def test_a_released_name_imports(name):
    pkgutil.resolve_name(name)


def test_the_released_models_are_registered_with_timm():
    sizes = ("micro", "cifar", "tiny", "small", "base")
    assert {f"couplformer_{size}" for size in sizes} <= set(timm.list_models("couplformer_*"))


@pytest.mark.parametrize("implementation", ["native", "lean", "plain"])
def test_a_model_saved_by_the_public_names_loads_and_decides(implementation, tmp_path):
    arguments = {"dim": 16, "depths": 1, "num_classes": 2}
    preprocessing = Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3)
    original = timm.create_model("couplformer_micro", **arguments).eval()
    config = ModelConfig("couplformer_micro", arguments, preprocessing, ["cat", "dog"])
    for name, content in model_files(original, config).items():
        (tmp_path / name).write_bytes(content)

    model = couplformer.load(tmp_path)
    model.set_implementation(implementation)
    images = torch.randn(3, 3, 8, 8)
    torch.testing.assert_close(model(images), original(images), rtol=0, atol=1e-4)
    assert model.config.preprocessing == preprocessing
    assert model.config.decide(torch.tensor([[1.0, 0.0], [0.0, 1.0]])).tolist() == [0, 1]
