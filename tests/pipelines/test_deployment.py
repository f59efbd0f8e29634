"""A classifier's ONNX file and MLflow model."""

import json

import onnx
import onnxruntime
import pytest
import timm
import torch
from making import COLOURS, ROOT, picture, without_the_project
from PIL import Image

import couplformer
from couplformer import onnx_export


def label_and_score(printed):
    label, score = printed.split()
    return label, pytest.approx(float(score), abs=1e-5)


@pytest.fixture
def jpeg(tmp_path, cli, finished_run):
    """A rotated photograph of another shape than the model's, and what `predict` says of it."""
    image, exif = picture(COLOURS["green"], (61, 40)), Image.Exif()
    image.paste(picture(COLOURS["red"], (27, 23)))
    exif[0x0112] = 6
    image.save(tmp_path / "photo.jpg", exif=exif)
    [row] = json.loads(cli("predict", finished_run, "photo.jpg", "--json")[1])
    return tmp_path / "photo.jpg", (row["label"], row["score"])


@pytest.mark.slow
def test_the_onnx_file_matches_predict_by_the_program_of_an_earlier_manual(cli, finished_run, jpeg, tmp_path):
    status, out, _ = cli("export", finished_run, "--out", "model.onnx", "--json")
    assert status == 0 and json.loads(out)["max_difference"] < 1e-4
    program = (ROOT / "tests/support/earlier_manual.py").read_text()
    assert label_and_score(without_the_project(program, "model.onnx", jpeg[0], cwd=tmp_path)) == jpeg[1]
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.slow
def test_an_int8_file_is_scored_beside_the_model(cli, finished_run, shards, tmp_path):
    result = json.loads(cli("export", finished_run, "--out", "q.onnx", "--int8", "--data", shards, "--json")[1])
    assert (result["top1"], result["model_top1"], result["count"]) == (100, 100, 15)
    assert b"MatMulInteger" in (tmp_path / "q.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("has_data", [True, False])
def test_an_int8_file_that_costs_too_much_is_not_written(cli, finished_run, shards, tmp_path, monkeypatch, has_data):
    def ruined(exported):
        for tensor in exported.graph.initializer:
            if tensor.name.startswith("head") and tensor.name.endswith("weight"):
                tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name))
        return exported

    monkeypatch.setattr(onnx_export, "quantised", ruined)
    status, _, error = cli("export", finished_run, "--out", "q.onnx", "--int8", *["--data", shards] * has_data)
    assert status == 1 and "--max-error" in error and not (tmp_path / "q.onnx").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {"stem": "whitened", "local": True},
        {"merge": "concat", "position": "learned", "stem": "conv"},
        {"attention": "full"},
    ],
)
def test_onnx_takes_any_batch_height_and_width(arguments):
    torch.manual_seed(0)
    model = timm.create_model("couplformer_micro", dim=16, depths=[1, 1], **arguments).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    session = onnxruntime.InferenceSession(onnx_export.to_onnx(model, (32, 32)).SerializeToString())
    for batch, height, width in [(1, 32, 32), (5, 17, 70), (3, 45, 12), (1, 3, 1)]:
        images = torch.randn(batch, 3, height, width)
        logits = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
        torch.testing.assert_close(logits, model(images), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_mlflow_model_matches_predict_on_a_raw_jpeg(finished_run, jpeg, tmp_path):
    program = (
        "import mlflow; mlflow.set_tracking_uri(sys.argv[1]); model = mlflow.pyfunc.load_model(sys.argv[2]);"
        "print(*model.predict([open(sys.argv[3], 'rb').read()] * 2).iloc[1, :2])"
    )
    run_id, store = json.loads((finished_run / "result.json").read_text())["mlflow_run_id"], finished_run.parent
    printed = without_the_project(
        program, f"sqlite:///{store}/mlflow.db", f"runs:/{run_id}/model", jpeg[0], cwd=tmp_path
    )
    assert label_and_score(printed) == jpeg[1]
    assert not list(store.rglob("*.pkl")) and couplformer.load(next(store.glob("mlartifacts/models/*/artifacts")))
