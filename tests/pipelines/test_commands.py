"""What all commands share: their errors, their help and their packaging."""

import json
import subprocess
import sys
import zipfile

import pytest
from making import ROOT
from run_variants import variant

from pipelines.cli import COMMANDS


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train data.path=nowhere", "nowhere does not exist"),
        ("train data.path=empty", "no images found"),
        ("train model.heads=7", "7 heads do not divide the width 64"),
        ("train model.head=4", "Did you mean model.heads?"),
        ("train model.name=resnet19", "Did you mean resnet1"),
        ("train ray.workers=9999 train.batch_size=99999", "can hold at most"),
        ("train model.position=null", "model.position has no value"),
        ("train model.global_pool=''", "one row of logits"),
        ("train model.name=test_resnet data.image_size=8 train.micro_batch_size=1", "cannot train on 1 image"),
        ("train train.epoch=1", "Did you mean train.epochs?"),
        ("train quickstrat", "Did you mean quickstart?"),
        ("train mlflow.uri=http://127.0.0.1:1", "no MLflow server answers"),
        ("train mlflow.uri=postgresql://me:secret@127.0.0.1:1/runs", "no database answers at postgresql://me:***@"),
        ("train mlflow.uri=htp://127.0.0.1:1", "cannot open the MLflow store"),
        ("train storage=s3://bucket/runs", "set mlflow.uri"),
        ("prepare empty --out out", "no images found"),
        ("evaluate empty --data digits", "not a run or model folder"),
        ("predict empty missing.png", "missing.png does not exist"),
        ("evaluate resnet18 --data digits --out model.safetensors", "must name a .json file"),
        ("evaluate resnet18 --data digits --int8 --device cuda", "--int8 scores on the CPU"),
        ("benchmark couplformer_tiyn", "Did you mean couplformer_tiny?"),
        ("benchmark couplformer_micro@fast", "no mode 'fast'"),
        ("export empty --out model.txt", "must name an .onnx file"),
        ("ui", "no runs yet"),
    ],
)
def test_a_mistake_ends_with_its_cause_and_leaves_nothing(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")  # in case a mistake is found too late
    (tmp_path / "empty").mkdir()
    status, out, error = cli(*arguments.split())
    assert (status, out) == (2, "") and cause in error and "Starting Ray" not in error
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_a_script_whose_help_imports_nothing_heavy(command, tmp_path):
    script = [sys.executable, "-X", "importtime", ROOT / "pipelines" / f"{command}.py", "--help"]
    done = subprocess.run(script, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert f"  couplformer {command}" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "ray", "mlflow", "numpy"}


@pytest.mark.parametrize("word", ["train.epoch=1", "mine.yaml"])
def test_a_misspelt_key_is_refused_without_pytorch(word, tmp_path):
    (tmp_path / "mine.yaml").write_text("{extends: quickstart, train: {epoch: 1}}")
    script = [sys.executable, "-X", "importtime", ROOT / "pipelines/train.py", word]
    done = subprocess.run(script, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "Did you mean train.epochs?" in done.stderr
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.slow
def test_the_wheel_holds_the_recipes(tmp_path):
    import shutil

    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, source], check=True, capture_output=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    wanted = [
        *source.glob("pipelines/recipes/**/*.yaml"),
        *(file for package in ("couplformer*", "data_prep", "pipelines") for file in source.glob(f"{package}/**/*.py")),
        *source.glob("pipelines/**/*.html"),
        *source.glob("couplformer/backends/cpu/*.[ch]*"),
        *source.glob("couplformer/conversion/fitted/*"),
    ]
    assert {str(file.relative_to(source)) for file in wanted} <= names and "pipelines/recipes/quickstart.yaml" in names


def test_json_has_null_for_what_is_no_number(cli, finished_run, tmp_path):
    variant(finished_run, tmp_path / "runs/a", float("nan"))
    status, out, _ = cli("runs", "--json")
    assert status == 0 and json.loads(out, parse_constant=pytest.fail)[0]["scores"]["top1"]["mean"] is None
