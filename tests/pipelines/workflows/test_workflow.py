import base64
import html.parser
import json
import os
import shutil
import statistics
import subprocess

import psutil
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from making import BIN, COLOURS, ROOT, SMALL, class_folders, files_in, small_recipe, train_here, weights
from mlflow import MlflowClient
from rescoring import assert_scores_are_the_models, distance, plain_scores
from servers import Watcher

from pipelines.runtime.cluster.capacity import Capacity, NodeGroup
from pipelines.workflows.definition import WORKFLOWS, load_workflow
from pipelines.workflows.drawing import draw
from pipelines.workflows.ledger import Ledger
from pipelines.workflows.work import StageContext

TINY = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in SMALL)}
TRAIN = {"run": "train", "recipe": "quickstart", "data.path": "${data}"}
SCORE = {"run": "evaluate", "model": "${model}", "data": "${data}"}


@pytest.fixture
def write(tmp_path, photos):
    def write(top=None, **stages):
        stages = {"data": {"run": "prepare", "source": str(photos)}} | stages
        tree = {"storage": str(tmp_path / "runs"), "set": TINY, "stages": stages} | (top or {})
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
        return str(tmp_path / "mine.yaml")

    return write


@pytest.fixture
def run_here(finished_run):
    """The stages one after the other, in this process; returns the names of those that ran."""

    def run(file, *overrides, forced=(), interrupted=False):
        ledger, ran = Ledger(load_workflow(file, overrides), forced), []
        (ledger.workflow.folder / "workflow.json").write_json(
            {"format_version": 1, "rounds": ledger.round - interrupted}
        )
        one_core = Capacity([NodeGroup(1, 0, 1)], [NodeGroup(1, 0, 1)])
        for name, stage in ledger.workflow.stages.items():
            entry = ledger.done[name] = ledger.entry_of(stage, ledger.work_of(stage))
            if not entry.is_cached:
                uri = f"sqlite:///{finished_run.parent}/mlflow.db"
                entry.finish(entry.work.run(StageContext(entry.folder, entry.work.demand(one_core), uri, "none")))
                ran.append(name)
        return ran

    return run


@pytest.mark.parametrize("file", sorted(WORKFLOWS.glob("*.yaml")), ids=lambda file: file.stem)
def test_shipped_workflows_are_valid(file, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.sweeping.trials.check_model", lambda recipe: None)  # the sweeps have their own test
    status, out, error = cli("workflow", file.stem, "--dry-run", "--json")
    assert status == 0, error
    states = [row["status"] for row in json.loads(out)["stages"]]
    assert states[0] == "new" and states[-1] == "waits" and not list(tmp_path.iterdir())


def test_what_is_shipped_can_share_one_storage():
    names = [load_workflow(file.stem).common.name for file in WORKFLOWS.glob("*.yaml")]
    names += [file.stem for file in WORKFLOWS.parent.rglob("*.yaml") if file.parent != WORKFLOWS]
    assert len(names) == len(set(names)) > 30


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ({"a": SCORE | {"model": "${b}"}, "b": TRAIN | {"after": "a"}}, "in a cycle: a -> b -> a"),
        ({"model": TRAIN | {"data.path": "${dta}"}}, "no stage 'dta'. Did you mean data?"),
        ({"model": TRAIN | {"run": "trian"}}, "Did you mean train?"),
        ({"model": TRAIN | {"model.heads": 3}}, "stage model: 3 heads do not divide"),
        ({"model": TRAIN | {"train.epoch": 3}}, "Did you mean train.epochs?"),
        ({"model": TRAIN | {"ray.workers": 999, "train.batch_size": 9999}}, "stage model: the recipe asks for 999"),
        ({"model": TRAIN | {"storage": "elsewhere"}}, "holds for the whole workflow"),
        ({"model": TRAIN | {"train.lr": "${data}"}}, "train.lr takes no stage's output"),
        ({"score": SCORE | {"model": "${data}"}}, "model takes a model, and data is a prepare stage"),
        ({"score": SCORE | {"model": "nowhere/run"}}, "not a finished run"),
        ({"model": TRAIN, "score": SCORE | {"batchsize": 2}}, "Did you mean batch_size?"),
        ({"model": TRAIN, "score": SCORE | {"batch_size": 0}}, "batch_size='0': should be greater than 0"),
        ({"model": TRAIN, "score": {"run": "evaluate", "model": "${model}"}}, "data is required"),
        ({"model": TRAIN, "score": SCORE | {"int8": "yes"}}, "int8 must be true or false"),
        ({"model": TRAIN, "score": SCORE | {"split": ["val", "test"]}}, "split=['val', 'test']: should be a valid str"),
        ({"speed": {"run": "benchmark", "sizes": [32, "3x"]}}, "sizes='3x': expected positive whole numbers"),
        ({"speed": {"run": "benchmark", "preset": "papr"}}, "preset='papr': should be 'headline', 'paper',"),
        ({"speed": {"run": "benchmark", "models": ["resnet19"]}}, "Did you mean resnet1"),
        ({"model": TRAIN, "speed": {"run": "benchmark", "models": "${model}@fast"}}, "no mode 'fast'"),
        ({"model": {"run": "sweep", "sweep": "heads"}, "score": SCORE}, "write ${model.best} or ${model.TRIAL}"),
        (
            {"s": {"run": "sweep", "sweep": "heads", "data.path": "${data}"}, "score": SCORE | {"model": "${s.x}"}},
            "no trial 'x'",
        ),
        ({"data": {"run": "prepare", "source": "nowhere"}}, "nowhere does not exist"),
        ({"model": TRAIN | {"recipe": "${data}"}}, "recipe takes a model, and data is a prepare stage"),
        ({"a": TRAIN, "b": {"run": "train", "recipe": "${a}", "model.heads": 3}}, "stage b: 3 heads do not divide"),
        ({"s": {"run": "sweep"}}, "or leave it out, and give `recipe`"),
        ({"../up": TRAIN}, "a stage's name"),
    ],
)
def test_a_wrong_workflow_is_refused_before_anything_runs(cli, write, tmp_path, stages, cause):
    status, _, error = cli("workflow", write(**stages))
    assert status == 2 and cause in error and not (tmp_path / "runs").exists()


def test_only_what_changed_runs_again(write, run_here, tmp_path, cli):
    source = class_folders(tmp_path / "source", 8)
    file = write(data={"run": "prepare", "source": str(source)}, model=TRAIN, score=SCORE, report={"run": "report"})
    assert run_here(file) == ["data", "model", "score", "report"]
    first = files_in(next((tmp_path / "runs/mine").glob("model-*")))
    assert run_here(file, "train.micro_batch_size=4", "stages.score.batch_size=2", "ray.workers=1") == []
    assert run_here(file, "stages.score.split=train") == ["score", "report"]
    drawn = cli("workflow", file, "train.lr=0.01", "--dry-run")[1].splitlines()
    assert [line.split()[3] for line in drawn[:4]] == ["cached", "new", "waits", "waits"]

    # The same bytes under a new date are prepared again, to the same fingerprint. So are the same weights.
    (source / "red/0.png").touch()
    assert run_here(file) == ["data", "report"]
    assert run_here(file, forced=["model"], interrupted=True) == ["model", "report"]
    assert run_here(file, forced=["model"]) == []  # the interrupted command, repeated
    assert run_here(file, forced=["score"]) == run_here(file, forced=["score"]) == ["score", "report"]
    shutil.rmtree(next((tmp_path / "runs/mine").glob("model-*-2")) / "model")
    assert run_here(file) == ["model", "report"]
    (source / "red/0.png").unlink()
    assert run_here(file) == ["data", "model", "score", "report"]
    assert first in [files_in(folder) for folder in (tmp_path / "runs/mine").glob("model-*")]


def test_the_stages_make_and_pass_on_the_right_models(write, run_here, finished_run, photos, shards, tmp_path):
    file = write(
        data={"run": "prepare", "source": str(shards)},
        model=TRAIN | {"train.epochs": 4},
        other=TRAIN | {"seed": 1},
        tuned=TRAIN | {"model.init": "${other}", "train.freeze_backbone": True},
        score=SCORE | {"model": "${tuned}"},
        again=TRAIN | {"train.epochs": 4, "seed": 1},
        first=SCORE,
        second=SCORE | {"model": "${again}"},
        report={"run": "report", "after": ["model", "other", "score", "first", "second"]},
    )
    run_here(file)
    model, other, tuned, score = (
        next(tmp_path.glob(f"runs/mine/{name}-*")) for name in ("model", "other", "tuned", "score")
    )
    assert distance(model, finished_run) == 0  # `train` made that one, from the same keys
    assert plain_scores(model, photos / "test")["top1"] == 100

    start = weights(other)
    moved = {key.partition(".")[0] for key, value in weights(tuned).items() if not torch.equal(value, start[key])}
    assert "head" in moved and "stages" not in moved
    assert_scores_are_the_models(json.loads((score / "scores.json").read_text()), tuned, photos / "test")

    # The report shows what differs between the models, also for one that it only scores, and averages over seeds.
    report = next(tmp_path.glob("runs/mine/report-*"))
    text = Page(report / "report.html").text
    assert "train.epochs4224" in text and "seed0101" in text and "train.lr" not in text
    assert "cannot be put down to any one of them" in text
    losses = [plain_scores(run, photos / "test")["eval_loss"] for run in (model, *tmp_path.glob("runs/mine/again-*"))]
    spread = rf"{statistics.mean(losses):.3f} $\pm$ {statistics.stdev(losses):.3f}"
    assert f"first, second & test & 2 & {spread}" in (report / "tables.tex").read_text()


def folder_of(file, stage, *overrides):
    ledger = Ledger(load_workflow(file, overrides))
    return ledger.entry_of(ledger.workflow.stages[stage], ledger.work_of(ledger.workflow.stages[stage])).folder


def test_more_values_and_seeds_extend_a_sweep_in_its_folder(write, shards, tmp_path):
    (tmp_path / "s.yaml").write_text("{recipe: quickstart, grid: {model.heads: [1, 2]}}")
    file = write(s={"run": "sweep", "sweep": "s.yaml", "data.path": str(shards)})
    more = folder_of(file, "s", "stages.s.grid.model.heads=[4, 2]", "stages.s.seeds=[3, 4]")
    assert folder_of(file, "s") == more != folder_of(file, "s", "train.lr=1")
    starts = [f"stages.s.grid.model.init=[{names}]" for names in ("resnet18", "resnet18, resnet50")]
    assert folder_of(file, "s", starts[0]) == folder_of(file, "s", starts[1])


def test_a_default_that_replaces_the_starting_models_value_changes_the_key(write, shards):
    file = write(d={"run": "train", "recipe": "coco", "data.path": str(shards), "model.init": "resnet18"})
    assert folder_of(file, "d") != folder_of(file, "d", "stages.d.detection.channels=256")


def test_a_benchmark_is_keyed_by_the_users_code_and_by_the_device(write, tmp_path, monkeypatch):
    (source := tmp_path / "timed.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    file = write(speed={"run": "benchmark", "models": ["couplformer_micro,attention=timed:Mine"]})
    before = folder_of(file, "speed")
    assert before != folder_of(file, "speed", "ray.gpu=false")
    source.write_text("# quicker")
    assert before != folder_of(file, "speed")


@pytest.mark.parametrize("kind", [{"run": "train", "recipe": "quickstart"}, {"run": "sweep", "sweep": "s.yaml"}])
def test_training_is_keyed_by_the_users_code(write, shards, tmp_path, monkeypatch, kind):
    (tmp_path / "s.yaml").write_text("{recipe: quickstart}")
    (source := tmp_path / "trained.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    file = write(model=kind | {"data.path": str(shards), "model.attention": "trained:Mine"})
    before = folder_of(file, "model")
    source.write_text("# mended")
    assert folder_of(file, "model") != before


def test_overrides_reach_the_stages(write, shards):
    file = write({"ray": {"workers": 1}}, a=TRAIN | {"train": {"lr": 1}}, b=TRAIN | {"train.epochs": 7})
    stages = load_workflow(file, [f"data.path={shards}", "train.lr=2", "stages.b.train.lr=3"]).stages
    assert stages["data"].settings["source"] == str(shards) and stages["a"].settings["data.path"] == "${data}"
    found = [[stages[name].settings[key] for key in ("train.lr", "train.epochs", "ray.workers")] for name in "ab"]
    assert found == [[2, 2, 1], [3, 7, 1]]


def test_an_override_is_checked_against_each_stages_own_recipe(write, cli):
    file = write({"set": {}}, model=TRAIN | {"train.keep_best": "top1"})
    assert cli("workflow", file, "train.patience=3", "--dry-run")[0] == 0
    assert "Did you mean train.patience?" in cli("workflow", file, "train.patiense=3", "--dry-run")[2]
    assert "this workflow has none" in cli("workflow", write({"set": {}}), "train.epochs=3", "--dry-run")[2]


def test_a_sweep_may_vary_the_model_that_it_starts_from(write, shards, finished_run, tmp_path, cli):
    (tmp_path / "s.yaml").write_text("{recipe: quickstart}")
    sweep = {"run": "sweep", "sweep": "s.yaml", "data.path": str(shards)}
    file = write(a=TRAIN, b=TRAIN | {"seed": 1}, s=sweep | {"grid.model.init": ["${a}", "${b}"]})
    assert cli("workflow", file, "--dry-run")[0] == 0
    start = shutil.copytree(finished_run / "model", tmp_path / "start")
    before = folder_of(file := write(s=sweep | {"grid.model.init": [str(start)]}), "s")
    (start / "config.json").write_text((start / "config.json").read_text().replace("blue", "navy"))
    assert folder_of(file, "s") != before


def test_force_also_restarts_a_stage_that_has_only_begun(write):
    workflow = load_workflow(file := write())
    (begun := folder_of(file, "data")).path.mkdir(parents=True)
    (begun / "half").write(b"")
    ledger, stage = Ledger(workflow, ["data"]), workflow.stages["data"]
    assert folder_of(file, "data") == begun != ledger.entry_of(stage, ledger.work_of(stage)).folder


def test_a_benchmark_asks_for_a_node_that_exists_and_for_quiet(write):
    ledger = Ledger(load_workflow(write({"set": {}}, speed={"run": "benchmark", "models": ["resnet18"]})))
    nodes = [NodeGroup(64, 0, 1), NodeGroup(16, 1, 1)]
    data, speed = (ledger.work_of(stage).demand(Capacity(nodes, nodes)) for stage in ledger.workflow.stages.values())
    assert (speed.cpus, speed.gpus) == (16, 1) and data.disturbs(speed) and not speed.disturbs(data)


@pytest.mark.parametrize(
    ("device", "gpu", "reserved", "used"),
    [("auto", "auto", 1, "auto"), ("auto", False, 0, "cpu"), ("cuda:3", False, 1, "cuda"), ("cpu", "auto", 0, "cpu")],
)
def test_a_stage_uses_a_gpu_only_if_it_has_reserved_one(write, device, gpu, reserved, used):
    speed = {"run": "benchmark", "models": ["resnet18"], "device": device}
    workflow = load_workflow(write({"set": {}, "ray": {"gpu": gpu}}, speed=speed))
    work = Ledger(workflow).work_of(workflow.stages["speed"])
    demand = work.demand(Capacity([NodeGroup(16, 4, 1)], [NodeGroup(16, 4, 1)]))
    options = work.set_up(work.options, StageContext(workflow.folder, demand, "", ""))
    assert (demand.gpus, options.device) == (reserved, used)


def test_the_best_trial_is_chosen_by_its_mean_over_seeds_and_never_on_test(write, tmp_path):
    (tmp_path / "s.yaml").write_text("{recipe: quickstart, grid: {model.heads: [1, 2]}, seeds: [0, 1]}")
    workflow = load_workflow(write(s={"run": "sweep", "sweep": "s.yaml"}))
    work = Ledger(workflow).work_of(workflow.stages["s"])
    scores = zip(work.trials, [90, 80, 50, 70], strict=True)
    rows = [{"trial": trial.name, "top1": top1, "status": "finished", "split": "val"} for trial, top1 in scores]
    assert work.output(workflow.folder, {"trials": rows}, "best").endswith("/heads=2-seed=0")
    with pytest.raises(ValueError, match="must not be done on test"):
        work.output(workflow.folder, {"trials": [row | {"split": "test"} for row in rows]}, "best")


def test_a_stage_takes_the_best_trials_recipe_and_the_workflows_set_does_not_undo_the_choice(write, shards):
    search = {"run": "sweep", "recipe": "quickstart", "data.path": str(shards), "grid.train.lr": [0.1, 0.2]}
    search |= {"conditions": {"plain": {}, "flipped": {"augment.flip": True}}, "mlflow.register": "searched"}
    longer = {"run": "train", "recipe": "${search.best}", "train.epochs": 30}
    file = write(search=search, longer=longer, seeds=longer | {"run": "sweep", "seeds": [3, 4]})
    ledger = Ledger(load_workflow(file, ["train.weight_decay=0.5"]))
    stages = ledger.workflow.stages
    entry = ledger.done["search"] = ledger.entry_of(stages["search"], ledger.work_of(stages["search"]))
    scores = zip(entry.work.trials, [50, 60, 70, 80], strict=True)
    rows = [{"trial": trial.name, "top1": top1, "status": "finished", "split": "val"} for trial, top1 in scores]
    entry.record["value"] = {"trials": rows}

    recipes = [ledger.work_of(stages["longer"]).recipe, *(t.recipe for t in ledger.work_of(stages["seeds"]).trials)]
    assert [recipe.seed for recipe in recipes] == [0, 3, 4]
    for recipe in recipes:
        train = recipe.train
        assert (train.lr, train.epochs, train.weight_decay, train.batch_size) == (0.2, 30, 0.5, 8)
        assert (recipe.augment.flip, recipe.data.path, recipe.mlflow.register) == (True, str(shards), None)
    with pytest.raises(ValueError, match="set mlflow.register in one"):
        load_workflow(file, ["mlflow.register=all"])


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_needs_no_other_file_and_users_text_stays_text(write, run_here, tmp_path):
    nasty = "<script>alert(1)<b>{{ 7 * 7 }}"
    source = class_folders(tmp_path / "source", 8, [*COLOURS, nasty])
    file = write(
        {"about": f"about {nasty}"},
        data={"run": "prepare", "source": str(source)},
        model=TRAIN,
        score=SCORE,
        attention={"run": "analyze", "model": "${model}", "data": "${data}", "images": 2},
        speed={"run": "benchmark", "models": ["${model}@eager"], "no_memory": True, "repeats": 1},
        report={"run": "report", "title": f"title {nasty}"},
    )
    run_here(file)
    page = Page(next(tmp_path.glob("runs/mine/report-*/report.html")))
    assert not page.tags & {"script", "b", "link"} and page.text.count(nasty) == 4
    assert all(heading in page.text for heading in ("Training", "Scores", "Attention: attention", "Speed: speed"))
    assert len(page.links) == 6
    assert all(base64.b64decode(link.removeprefix("data:image/png;base64,"))[1:4] == b"PNG" for link in page.links)


@given(st.lists(st.sets(st.integers(0, 7)), min_size=1, max_size=8))
def test_the_drawn_lines_lead_from_each_stage_to_exactly_its_ancestors(choices):
    needs = [sorted(need for need in chosen if need < number) for number, chosen in enumerate(choices)]
    rows = [
        {"stage": f"s{n}", "run": "x", "status": "new", "needs": [f"s{m}" for m in ms]} for n, ms in enumerate(needs)
    ]
    ancestors, lanes = [], {}
    for number, line in enumerate(draw(rows).splitlines()):
        ancestors.append({a for need in needs[number] for a in (need, *ancestors[need])})
        graph = line.partition(f"  s{number}")[0][::2]
        own = graph.index("○")
        joined = [lanes[lane] for lane, letter in enumerate(graph) if letter in "├┼└┴"]
        joined += [lanes[own]] if own in lanes else []
        assert {a for need in joined for a in (need, *ancestors[need])} == ancestors[number]
        lanes = {lane: lanes[lane] for lane, letter in enumerate(graph) if letter in "│├┼"}
        lanes |= {own: number} if any(number in later for later in needs) else {}


@pytest.mark.slow
@pytest.mark.e2e
def test_on_ray_a_failure_stops_only_its_dependants_and_a_second_run_does_the_rest(write, photos, tmp_path):
    study = {"recipe": "quickstart", "grid": {"train.lr": [1e-4, 5e-3]}, "report": {"metrics": ["eval_loss"]}}
    study |= {"sample": {"train.weight_decay": {"uniform": [0, 1]}}, "search": "optuna"}
    study |= {"random_samples": 1, "samples": 2}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(study | {"max_concurrent": 1}))
    stages = {
        "model": TRAIN | {"train.batch_size": 99},
        "score": SCORE,
        "study": {"run": "sweep", "sweep": "s.yaml", "data.path": "${data}", "data.holdout": 0.25},
        "best": SCORE | {"model": "${study.best}"},
    }
    shared = {key: value for key, value in TINY.items() if key != "train.lr"}
    file = write({"ray": {"workers": 1, "cpus_per_worker": 1, "gpu": False}, "set": shared}, **stages)
    client = MlflowClient(f"sqlite:///{(tmp_path / 'tracking.db')}")

    def command(*words):
        words = [BIN / "couplformer", "workflow", file, f"mlflow.uri={client.tracking_uri}", *words, "--json"]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.stdout and "Traceback" not in done.stderr, done.stderr
        result = json.loads(done.stdout)
        return done, client.get_run(result["mlflow_run_id"]).info, [row["status"] for row in result["stages"]]

    def children(parent):
        runs = client.search_runs([parent.experiment_id], f"tags.mlflow.parentRunId = '{parent.run_id}'")
        return {run.info.run_name.split("-")[0]: run.info for run in runs}

    done, parent, states = command()
    assert (done.returncode, parent.status) == (1, "FAILED") and "larger than the 48 training images" in done.stderr
    assert states == ["done", "failed", "skipped", "done", "done"]
    assert done.stderr.index("[study] started") < done.stderr.index("[model] failed")  # side by side

    done, again, states = command("stages.model.train.batch_size=8")
    assert (done.returncode, again.status, again.run_id) == (0, "FINISHED", parent.run_id)
    assert states == ["cached", "done", "done", "cached", "cached"]
    assert {name: run.status for name, run in children(parent).items()} == dict.fromkeys(["data", *stages], "FINISHED")
    assert set(children(children(parent)["study"])) == {"lr=0.0001", "lr=0.005"}

    rows = {row["stage"]: row for row in json.loads(done.stdout)["stages"]}
    assert_scores_are_the_models(rows["score"]["value"], rows["model"]["folder"], photos / "test")
    trials, [proposed] = (rows["study"]["value"][key] for key in ("trials", "proposed"))
    assert [trial["train.weight_decay"] == proposed["train.weight_decay"] for trial in trials] == [0, 0, 1, 1]
    idle, learnt = (min(trial["eval_loss"] for trial in trials[start::2]) for start in (0, 1))
    assert rows["best"]["value"]["eval_loss"] == pytest.approx(learnt, abs=1e-4) and learnt < idle - 0.1

    done, _, states = command("stages.model.train.batch_size=8")
    assert states == ["cached"] * 5 and "Starting Ray" not in done.stderr


@pytest.mark.slow
@pytest.mark.faults
def test_a_stopped_workflow_saves_its_training_and_continues(write, shards, tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/support/paced.py", tmp_path)
    (pace := tmp_path / "pace").touch()
    slow = {"model.attention": "paced:Paced", "train.batch_size": 2, "train.epochs": 4, "train.log_every": 1}
    file = write({"ray": {"workers": 1, "gpu": False}}, model=TRAIN | slow)
    command = [BIN / "couplformer", "workflow", file, f"data.path={shards}"]
    process = psutil.Popen(
        command, cwd=tmp_path, env=os.environ | {"PACE": str(pace)}, stderr=subprocess.PIPE, text=True
    )
    watcher = Watcher(process)
    watcher.until(lambda: any(tmp_path.glob("runs/mine/model-*/journal/*")) or process.poll() is not None)
    process.terminate()
    assert "Saving a checkpoint first" in process.communicate()[1] and process.returncode == 130
    assert watcher.survivors() == []
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")

    def statuses():
        return {run.info.run_name.split("-")[0]: run.info.status for run in client.search_runs(["1"])}

    assert statuses() == {"mine": "KILLED", "data": "FINISHED", "model": "KILLED"}
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "[model] Continuing from step" in done.stderr
    assert statuses() == dict.fromkeys(["mine", "data", "model"], "FINISHED")

    monkeypatch.syspath_prepend(tmp_path)
    train_here(small_recipe(shards, tmp_path / "runs", *(f"{key}={value}" for key, value in slow.items())))
    assert distance(next(tmp_path.glob("runs/mine/model-*")), tmp_path / "runs/run") < 1e-3  # as if never stopped
