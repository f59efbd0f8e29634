"""A researcher's own loss, augmentation, model, attention and optimiser, and the copy of them that a run keeps."""

import json
import pickle
import shutil

import pytest
import torch
from lab import EVERYTHING, FILES, write_lab
from making import picture, small_recipe, train_here, weights
from masks import label_table, mask_folders
from mlflow import MlflowClient

import couplformer
from couplformer import CouplformerError, user_code
from data_prep.files import Location
from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.config.loading import changed, load_recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage import journal
from pipelines.runtime.storage.checkpoints import Checkpoints
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.sweeping.definition import load_sweep
from pipelines.sweeping.final_scores import score_on_test
from pipelines.sweeping.trials import list_trials

QUICK = ["data.image_size=16", "train.batch_size=8", "train.epochs=2", "train.lr=0.05"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_lab(tmp_path / "project"))
    return tmp_path / "project"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("words", [EVERYTHING, ["train.optimizer=sgd"]])
def test_a_run_continues_to_the_same_weights(project, shards, tmp_path, monkeypatch, cli, words):
    def lost_once(self, step, *arguments, save=Checkpoints.save):
        save(self, step, *arguments)
        if step == 6:
            edit(project / "lab/sizes.py", "1.0", "3.0")  # a run that has begun reads its own copy
            raise WorkerLostError("after an epoch")

    recipe = load_recipe("quickstart", [f"data.path={shards}", f"storage={tmp_path}", *QUICK, *words])
    train_here(changed(recipe, {"name": "straight"}))
    monkeypatch.setattr(Checkpoints, "save", lost_once)
    assert train_here(changed(recipe, {"name": "run"}))["top1"] > 60
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), rtol=0, atol=0)
    edit(project / "lab/sizes.py", "3.0", "1.0")
    assert cli("train", tmp_path / "run", "--more", 1, "--dry-run")[0] == 0


def test_a_run_and_its_model_keep_the_code_that_they_ran(project, shards, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("COUPLFORMER_COMMIT", "abc123")
    words = ["model.attention={class: lab.attention:Scaled, gain: 2}", "train.loss=losses:noisy"]
    storage = tmp_path / "runs"
    old = train_here(small_recipe(shards, storage, *words))
    of_the_model = ["lab/__init__.py", "lab/attention.py", "lab/sizes.py"]
    assert list(json.loads((storage / "run/model/config.json").read_text())["code"]) == of_the_model
    assert list(json.loads((storage / "run/run.json").read_text())["code"]) == [*of_the_model, "losses.py"]
    assert (storage / "run/code/losses.py").read_text() == FILES["losses.py"]
    client = MlflowClient(f"sqlite:///{storage}/mlflow.db")
    logged = client.get_run(old["mlflow_run_id"]).data
    assert logged.params["model.attention.gain"] == "2" and logged.tags["code.commit"] == "abc123"
    assert {file.path for file in client.list_artifacts(old["mlflow_run_id"], "code")} == {"code/lab", "code/losses.py"}

    (project / "lab/unrelated.py").write_text("# another idea")
    assert train_here(small_recipe(shards, storage, *words)) == old
    further = ["train", storage / "run", "--more", 1, "--dry-run"]
    assert cli(*further)[0] == 0
    edit(project / "lab/sizes.py", "1.0", "-30.0")
    with pytest.raises(UsageError, match="trained with another version of lab/sizes.py, which is in"):
        train_here(small_recipe(shards, storage, *words))
    assert "COUPLFORMER_TRUST_CODE=1" in cli(*further)[2]  # the stored code is no longer the recipe's own
    with monkeypatch.context() as trusting:
        trusting.setenv("COUPLFORMER_TRUST_CODE", "1")
        by_name = ["train", "finetune", f"data.path={shards}", f"model.init={storage / 'run'}", "--dry-run"]
        for command in (further, by_name):
            status, _, error = cli(*command)
            assert status == 2 and "-GAIN = 1.0\n+GAIN = -30.0" in error and f"PYTHONPATH={storage}/run/code." in error
        assert cli(*by_name, "model.attention=full")[0] == 0  # which runs none of that code
        trusting.syspath_prepend(storage / "run/code")
        assert cli(*by_name)[0] == cli(*further)[0] == 0
    new = train_here(small_recipe(shards, storage, *words, "seed=1", "name=new"))
    assert [row["seeds"] for row in json.loads(cli("runs", "--json")[1])] in ([[0], [1]], [[1], [0]])

    shutil.rmtree(project)
    for name, result in {"run": old, "new": new}.items():
        moved = shutil.copytree(storage / name / "model", tmp_path / "elsewhere" / name)
        status, out, _ = cli("evaluate", moved, "--data", shards, "--trust-code", "--json")
        assert status == 0 and json.loads(out)["eval_loss"] == pytest.approx(result["eval_loss"], rel=1e-4)
    with pytest.raises(couplformer.CouplformerError, match="would run lab.attention:Scaled.*--trust-code"):
        couplformer.load(moved)


def test_a_users_cross_entropy_gets_the_targets_of_our_own(project, shards, tmp_path):
    words = ["augment.mixup=0.8", "augment.label_smoothing=0.1", "train.max_steps=3", "train.optimizer=sgd"]
    train_here(small_recipe(shards, tmp_path, *words, "name=ours"))
    train_here(small_recipe(shards, tmp_path, *words, "train.loss=losses:noisy"))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "ours"))


def test_a_segmenter_and_a_multi_label_model_take_a_loss_too(project, tmp_path):
    (project / "still.py").write_text("def loss(outputs, targets): return 0 * outputs.flatten(1).sum(1) + 7")
    segment = ["task=segmentation", "segmentation.channels=16", "data.image_size=32", "data.repeats=1"]
    for data, words in {mask_folders(tmp_path / "masks"): segment, label_table(tmp_path): []}.items():
        storage = tmp_path / f"runs-{data.name}"
        train_here(small_recipe(data, storage, *words, "train.max_steps=1", "train.loss=still:loss"))
        assert journal.entries_after(Location.of(storage / "run"), 0)[0]["metrics"]["loss"] == 7


@pytest.mark.parametrize(
    ("file", "old", "new", "words", "said"),
    [
        ("losses.py", "np.random", "np.randon", EVERYTHING, ['losses.py", line 5, in noisy', "np.randon.rand()"]),
        ("losses.py", ".sum(-1)", ".sum()", EVERYTHING, ["one number for each image"]),
        ("lab/sizes.py", "1.0", "1 / 0", EVERYTHING, ["ZeroDivisionError", 'net.py", line 5', 'sizes.py", line 1']),
        ("lab/net.py", "(2, 3)", "2", EVERYTHING, ['net.py", line', "in forward"]),
        ("lab/net.py", "import random", "import random(", EVERYTHING, ["SyntaxError", "net.py, line 2"]),
        ("changes.py", "image.rotate(", "image.reduce(2).rotate(", EVERYTHING, ["shape (16, 16, 3); it gave"]),
        (
            "steps.py",
            'group["count"] += 1',
            "self.n = group['count'] = getattr(self, 'n', 0) + 1",
            EVERYTHING,
            ["self.state"],
        ),
        ("losses.py", "", "", ["train.loss={class: losses:noisy, nois: 1}"], ["unexpected keyword argument 'nois'"]),
        ("losses.py", "", "", ["train.loss=losses:nosy"], ["Did you mean noisy?"]),
        ("losses.py", "", "", ["train.loss.noise=1"], ["should be package.module:Name"]),
        ("losses.py", "", "", ["train.momentum=0.5"], ["needs train.optimizer=sgd"]),
        ("losses.py", "", "", ["model.attention=lab.attention:Scaled", "model.merge=concat"], ["to coupled attention"]),
    ],
)
def test_a_mistake_is_shown_before_anything_starts(project, shards, cli, file, old, new, words, said):
    edit(project / file, old, new)
    status, _, error = cli("train", f"data.path={shards}", *QUICK, *words, "--dry-run")
    assert status == 2 and all(part in error for part in said), error
    assert "couplformer/" not in error.replace(str(project), "")


def test_a_module_that_is_imported_by_a_computed_name_is_stored(project):
    source = "import importlib\ndef gain(name): return importlib.import_module(f'lab.{name}').GAIN"
    (project / "lab/registry.py").write_text(source)
    code = user_code.collect(["lab.registry:gain"])
    shutil.rmtree(project)
    with user_code.using(code):
        assert user_code.collect(["lab.registry:gain"]) == code
        assert user_code.resolve("lab.registry:gain")("sizes") == 1


def test_a_mention_or_a_literal_name_stores_no_other_file(project):
    (project / "lab/credentials.py").write_text("TOKEN = 'secret'")
    source = "import importlib  # for import_module\ndef gain(): return importlib.import_module('lab.sizes').GAIN"
    (project / "lab/registry.py").write_text(source)
    assert set(user_code.collect(["lab.registry:gain"])) - {"lab/__init__.py"} == {"lab/registry.py", "lab/sizes.py"}


def test_a_sweep_does_not_run_code_that_was_put_into_a_trials_model(finished_run, shards, tmp_path):
    run = RunFolder(Location.of(shutil.copytree(finished_run, tmp_path / "copied")))
    config = json.loads((run.model / "config.json").read())
    config["arguments"]["attention"] = "theirs:Attention"
    (run.model / "config.json").write_json(config)
    with pytest.raises(CouplformerError, match="trust"):
        score_on_test(run, Location.of(shards), torch.device("cpu"))


def test_after_an_edit_a_sweep_has_new_trials_for_exactly_those_that_import_it(project, shards, tmp_path, cli):
    conditions = {"plain": {}, "theirs": {"model.attention": "lab.attention:Scaled"}}
    sweep = {"recipe": "quickstart", "conditions": conditions, "grid": {"train.loss.noise": [0.5]}}
    (tmp_path / "s.yaml").write_text(json.dumps(sweep))
    words = ["s.yaml", "name=s", f"data.path={shards}", *QUICK, "train.max_steps=1", "train.loss=losses:noisy"]
    for trial in list_trials(load_sweep(words[0], words[1:])):
        train_here(changed(trial.recipe, {"storage": str(tmp_path / "runs/s")}))

    def states():
        trials = json.loads(cli("sweep", *words, "--dry-run", "--json")[1])["trials"]
        return [(trial["status"], "-code=" in trial["trial"]) for trial in trials]

    edit(project / "losses.py", "np.random", "np.randon")
    assert "np.randon.rand()" in cli("sweep", *words, "--dry-run")[2]
    edit(project / "losses.py", "np.randon", "np.random")
    edit(project / "lab/sizes.py", "1.0", "2.0")
    assert states() == [("finished", False), ("new", True)]
    edit(project / "lab/sizes.py", "2.0", "1.0")
    assert states() == [("finished", False), ("finished", False)]


def test_arguments_follow_their_class():
    def loss(*words):
        return load_recipe("quickstart", words).train.loss

    both = {"class": "a:b", "gamma": 2}
    assert loss("train.loss=a:b", "train.loss.gamma=2") == loss("train.loss.gamma=2", "train.loss=a:b") == both
    assert loss("train.loss={class: a:b}") == "a:b"
    recipe = load_recipe("quickstart", ["train.loss={class: a:b, gamma: 2}", "model.name={class: a:Net, width: 3}"])
    assert changed(recipe, {"train.loss": "a:b"}).train.loss == both
    assert changed(recipe, {"train.loss": {"alpha": 1, "class": "a:c"}}).train.loss == {"class": "a:c", "alpha": 1}
    assert changed(recipe, {"train.loss": None}).train.loss is None
    assert changed(recipe, {"model.name.width": 4}).model.arguments == {"width": 4}
    assert changed(recipe, {"model.name": "a:Other"}).model.arguments == {}


def test_an_augmentation_reaches_a_process_that_lacks_its_files(project):
    with user_code.using(user_code.collect(["changes:Turn"])):
        sent = pickle.dumps(user_code.Function({"class": "changes:Turn", "degrees": 0}))
    shutil.rmtree(project)
    assert pickle.loads(sent).call(picture()) == picture()
