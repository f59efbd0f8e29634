"""`couplformer runs`."""

import csv
import json
import subprocess
import sys

import pytest
import yaml
from making import files_in
from run_variants import variant


def test_runs_shows_what_differs_and_averages_over_seeds(cli, finished_run, tmp_path):
    for seed, top1 in enumerate([70.0, 80.0, None]):
        variant(finished_run, tmp_path / f"runs/slow-{seed}", top1, seed, lr=0.001, log_every=seed + 1)
    variant(finished_run, tmp_path / "runs/sweep/=fast|x", 90.0, lr=0.01)
    (tmp_path / "runs/sweep/sweep.json").write_text('{"format_version": 1}')
    (variant(finished_run, tmp_path / "runs/damaged") / "recipe.yaml").write_text("[")

    status, out, error = cli("runs", "--json", "--out", "runs.csv")
    fast, slow = json.loads(out)
    assert status == 0 and "damaged is left out" in error
    assert (fast["settings"], slow["settings"]) == ({"train.lr": 0.01}, {"train.lr": 0.001})
    assert slow["scores"]["top1"] == {"mean": 75, "std": pytest.approx(50**0.5)}
    assert slow["status"] == {"finished": 2, "unfinished": 1}
    assert fast["bytes"] == sum(map(len, files_in(tmp_path / "runs/sweep/=fast|x").values()))
    assert [row["top1"] for row in csv.DictReader(open("runs.csv"))] == ["90.0", "75.0"]  # noqa: SIM115
    text = cli("runs")[1]
    assert "75.00 ± 7.07" in text and r"=fast\|x" in text and fast["data_fingerprint"][:8] in text
    assert [group["runs"] for group in json.loads(cli("runs", "sweep", "--json")[1])] == [["sweep/=fast|x"]]
    assert cli("runs", "--sort", "f2")[0] == 2


def test_runs_does_not_list_the_arguments_that_another_model_lacks(cli, finished_run, tmp_path):
    variant(finished_run, tmp_path / "runs/ours", 90.0)
    file = variant(finished_run, tmp_path / "runs/theirs", 80.0) / "recipe.yaml"
    recipe = yaml.safe_load(file.read_text())
    file.write_text(yaml.safe_dump(recipe | {"model": {"name": "resnet18", "init": None}}))
    settings = [group["settings"] for group in json.loads(cli("runs", "--json")[1])]
    assert settings == [{"model.name": "couplformer_micro"}, {"model.name": "resnet18"}]


def test_runs_imports_nothing_heavy(finished_run):
    program = "import sys; from pipelines.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", program, "runs", "--storage", finished_run.parent], text=True)
    assert "finished" in out and not {"torch", "mlflow", "ray", "pandas"} & set(out.split())
