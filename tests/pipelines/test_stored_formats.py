"""What users stored with a release must open in every later one. The files in `fixtures/` are never rewritten.

Each release adds a folder, with `support/release_sample.py`. It holds a prepared set, a finished run of it, a finished
workflow with a sweep, and the pictures and logits that the release itself got from them. From 0.2.0 on, it also holds a
folder of predictions, a sweep that Optuna searched, and a set and a model for each other kind of data. From 0.3.0
on, it has runs on a frozen backbone, and more kinds of model.
"""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from making import ROOT, picture, read_back, train_here, weights
from PIL import Image
from release_sample import HEADS

import couplformer
from pipelines.runtime.config.loading import load_recipe

RELEASES = sorted(folder.name for folder in (ROOT / "tests/fixtures").iterdir())
SINCE_0_2 = pytest.mark.parametrize("stored", RELEASES[1:], indirect=True)
SINCE_0_3 = pytest.mark.parametrize("stored", RELEASES[2:], indirect=True)
KINDS = [
    (release, folder.parent.name)
    for release in RELEASES
    for folder in sorted((ROOT / "tests/fixtures" / release).glob("*/model"))
]


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "stored")


def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def test_the_shards_hold_what_they_held(stored):
    found = {name: [label, int(pixels.sum())] for name, (label, pixels) in read_back(stored / "shards").items()}
    assert found == expected(stored)["pictures"]


def check_answers(stored, folder, was):
    model, pixels = couplformer.load(stored / folder), read_back(stored / "shards")
    images = np.stack([model.config.preprocessing(Image.fromarray(pixels[name][1])) for name in sorted(pixels)])
    torch.testing.assert_close(
        logits := model(torch.from_numpy(images)), torch.tensor(was["logits"]), rtol=0, atol=1e-4
    )
    assert model.config.decide(logits).tolist() == was["labels"]


@pytest.mark.parametrize("folder", ["runs/run", "runs/run/model", "runs/run/last"])
def test_the_models_give_the_logits_that_they_gave(stored, folder):
    check_answers(stored, folder, expected(stored)["last" if folder.endswith("last") else "model"])


@SINCE_0_3
@pytest.mark.parametrize("name", HEADS)
def test_a_run_on_a_frozen_backbone_answers_and_continues_as_it_did(stored, name, monkeypatch):
    check_answers(stored, f"heads/{name}", was := expected(stored)["heads"][name])
    monkeypatch.chdir(stored)
    run = stored / "heads" / name
    (run / "result.json").unlink()
    for folder in (run / "model", *sorted(run.glob("checkpoints/*"))[-1:]):
        shutil.rmtree(folder)
    recipe, *words = HEADS[name]
    train_here(load_recipe(recipe, [*words, "model.init=runs/run", "storage=heads", f"name={name}"]))
    check_answers(stored, f"heads/{name}", was)


def test_the_run_is_listed_and_scores_as_it_did(stored, cli):
    result = json.loads((stored / "runs/run/result.json").read_text())
    [row] = json.loads(cli("runs", "run", "--storage", stored / "runs", "--json")[1])
    scores = json.loads(cli("evaluate", stored / "runs/run", "--data", stored / "shards", "--json")[1])
    for key in ("top1", "eval_loss", "macro_f1"):
        assert row["scores"][key]["mean"] == result[key] == pytest.approx(scores[key], abs=1e-4)


def test_a_new_seed_of_the_run_is_averaged_with_it(stored, cli):
    words = ["name=run-again", "seed=77", f"storage={stored / 'runs'}", f"data.path={stored / 'shards'}"]
    train_here(load_recipe(str(stored / "runs/run/recipe.yaml"), words))
    rows = json.loads(cli("runs", "--storage", stored / "runs", "--json")[1])
    assert ["run", "run-again"] in [row["runs"] for row in rows]


def test_the_run_continues_from_its_checkpoint_to_the_same_weights(stored):
    run = stored / "runs/run"
    last = weights(run, "last")
    (run / "result.json").unlink()
    for folder in (run / "model", run / "last", max((run / "checkpoints").iterdir())):
        shutil.rmtree(folder)
    recipe = yaml.safe_load((run / "recipe.yaml").read_text())
    if "backend" in recipe["train"]:  # what 0.2.0 stored for train.backend=native
        (run / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"train": recipe["train"] | {"backend": "native"}}))
    first_report = (segment := min((run / "journal").iterdir())).read_text()
    train_here(
        load_recipe(str(run / "recipe.yaml"), ["name=run", f"storage={run.parent}", f"data.path={stored / 'shards'}"])
    )
    assert segment.read_text() == first_report  # it did not start again
    torch.testing.assert_close(weights(run, "last"), last, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("stored", "kind"), KINDS, indirect=["stored"])
def test_the_other_kinds_of_model_score_their_sets_as_they_did(stored, cli, kind):
    folder = stored / kind
    status, out, error = cli("evaluate", folder / "model", "--data", folder / "shards", "--trust-code", "--json")
    assert status == 0, error
    was = expected(stored)["scores"][kind]
    was.pop("out", None)  # the path of a detector's results
    scores = {key: value for key, value in was.items() if not isinstance(value, dict | list)}
    assert {key: json.loads(out)[key] for key in scores} == pytest.approx(scores, abs=1e-3)


@SINCE_0_2
def test_the_folder_of_predictions_takes_more_images(stored, cli):
    folder = stored / "predictions.parquet"
    before = pq.read_table(folder).to_pylist()
    picture().save(stored / "new.png")
    status, _, error = cli("predict", stored / "runs/run", stored / "new.png", "--out", folder)
    assert status == 0, error
    *kept, new = pq.read_table(folder).to_pylist()
    assert kept == before and new["image"].endswith("new.png") and new["error"] is None


@SINCE_0_2
def test_a_folder_of_predictions_knows_a_model_of_the_first_format(stored, cli):
    record = json.loads((file := stored / "predictions.parquet/_plan/prediction.json").read_text())
    record["settings"]["the model's fingerprint"] = "a3cdc8ddbd557745"  # what 0.2.0 stored for this model
    file.write_text(json.dumps(record))
    picture().save(stored / "new.png")
    words = [stored / "new.png", "--out", stored / "predictions.parquet"]
    assert "other settings" in cli("predict", stored / "runs/run", *words)[2]
    assert cli("predict", ROOT / "tests/fixtures/0.1.0/runs/run", *words)[0] == 0


@SINCE_0_2
def test_a_search_goes_on_from_its_proposals(stored, cli, monkeypatch):
    monkeypatch.chdir(stored)
    status, out, error = cli("sweep", "search.yaml", "data.path=shards", "--dry-run", "--json")
    assert status == 0, error
    assert [trial["status"] for trial in json.loads(out)["trials"]] == ["finished"] * 2  # one random, one proposed


def test_the_workflow_and_its_sweep_need_not_run_again(stored, cli, monkeypatch):
    monkeypatch.chdir(stored)
    status, out, error = cli("workflow", "flow.yaml", "--json")
    assert status == 0, error
    assert {row["run"]: row["status"] for row in json.loads(out)["stages"]} == dict.fromkeys(
        ["prepare", "sweep", "train", "evaluate"], "cached"
    )
