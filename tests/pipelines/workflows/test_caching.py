"""Which stages run again."""

import shutil

from making import class_folders, files_in, picture
from workflow_parts import SCORE, TRAIN

from pipelines.workflows.definition import load_workflow
from pipelines.workflows.ledger import Ledger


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


def test_a_change_in_a_tables_image_folder_prepares_the_data_again(write, run_here, tmp_path, cli):
    images = class_folders(tmp_path / "elsewhere", 4)
    rows = [f"{file.relative_to(images)},{file.parent.name}" for file in sorted(images.rglob("*.png"))]
    (tmp_path / "sheet").mkdir()
    (tmp_path / "sheet/labels.csv").write_text("\n".join(["image,label", *rows]))
    for number, folder in enumerate((str(images), "../elsewhere", "elsewhere")):
        file = write(data={"run": "prepare", "source": "sheet/labels.csv", "image_folder": folder})
        run_here(file)
        assert "cached" in cli("workflow", file, "--dry-run")[1]
        picture(seed=number).save(images / "red/0.png")
        assert "cached" not in cli("workflow", file, "--dry-run")[1]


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


def test_training_is_keyed_by_the_modules_that_it_imports(write, shards, tmp_path, monkeypatch):
    (package := tmp_path / "trained").mkdir()
    (package / "attention.py").write_text("from . import parts")
    (package / "parts.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    keys = {"recipe": "quickstart", "data.path": str(shards), "model.attention": "trained.attention:Mine"}
    file = write(model={"run": "train"} | keys, trials={"run": "sweep"} | keys)
    before = [folder_of(file, stage) for stage in ("model", "trials")]
    (package / "unrelated.py").write_text("")
    assert folder_of(file, "model") == before[0]
    (package / "parts.py").write_text("# mended")
    assert folder_of(file, "model") != before[0]
    assert folder_of(file, "trials") == before[1]  # the sweep itself trains again the trials that import it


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
