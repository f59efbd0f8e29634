"""The MLflow UI in a real browser, on what a workflow and its sweep left there."""

import itertools
import json
import re
import shutil
import signal
import statistics
import subprocess

import pytest
import yaml
from latex_tools import PDFLATEX, compiled
from making import BIN, SMALL
from mlflow import MlflowClient
from rescoring import plain_scores
from servers import Watcher, free_port, running

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic", "--no-proxy-server"]

pytestmark = [pytest.mark.slow, pytest.mark.e2e, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture
def storage(shards, tmp_path):
    study = {"run": "sweep", "sweep": "heads.yaml", "data.path": str(shards), "data.holdout": 0.25}
    final = {"run": "sweep", "recipe": "${study.best}", "train.epochs": 4, "seeds": [0, 1], "max_concurrent": 1}
    for sweep in (study, final):  # every model's top-1 is 100, so the loss is what tells them apart
        sweep["report"] = {"metrics": ["eval_loss"], "speed_batch_size": 0}
    speed = {"run": "benchmark", "models": ["${study.heads=1-seed=0}@eager"], "no_memory": True, "repeats": 1}
    stages = {"study": study, "final": final, "speed": speed, "report": {"run": "report"}}
    small = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in SMALL)}
    (tmp_path / "heads.yaml").write_text("{recipe: quickstart, grid: {model.heads: [1, 2]}, max_concurrent: 1}")
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"about": "Two head counts.", "set": small, "stages": stages}))
    done = subprocess.run([BIN / "couplformer", "workflow", "mine.yaml"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    return tmp_path / "runs"


def check_the_winners_table(storage, photos):
    """Check that the best setting was trained for longer, and that the LaTeX has its scores. Return its loss."""
    on_val = [json.loads(file.read_text())["eval_loss"] for file in sorted(storage.glob("mine/study-*/*/result.json"))]
    finals = sorted(storage.glob("mine/final-*/seed=*"))
    recipes = [yaml.safe_load((run / "recipe.yaml").read_text()) for run in finals]
    heads = [1 + on_val.index(min(on_val))]
    assert [(one["seed"], one["train"]["epochs"], one["model"]["heads"]) for one in recipes] == [
        (0, 4, heads),
        (1, 4, heads),
    ]
    scores = [plain_scores(run, photos / "test")["eval_loss"] for run in finals]
    table = (finals[0].parent / "test.tex").read_text()
    assert rf"{statistics.mean(scores):.3f} $\pm$ {statistics.stdev(scores):.3f} &" in table
    assert table.partition("\n")[2] in (storage / "mine/report.tex").read_text()
    if PDFLATEX:
        assert compiled(storage / "mine/report.tex", storage.parent).startswith(b"%PDF")
    return min(on_val)


def test_from_a_sweep_to_a_table_and_what_the_ui_displays_of_it(storage, photos):
    from playwright.sync_api import expect, sync_playwright

    best = check_the_winners_table(storage, photos)
    port, found = free_port(), MlflowClient(f"sqlite:///{storage}/mlflow.db").search_runs(["1"])
    ids = {run.info.run_name: run.info.run_id for run in found}
    trials, home = ["heads=1-seed=0", "heads=2-seed=0"], f"http://127.0.0.1:{port}/#"
    expect.set_options(timeout=90_000)
    command = [BIN / "couplformer", "ui", "--storage", storage, "--port", port]
    with running(command, port, stderr=subprocess.PIPE, text=True) as ui:
        printed = next(line for line in ui.stderr if "http://" in line)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
            page = browser.new_page(viewport={"width": 2600, "height": 900})
            page.set_default_timeout(90_000)
            # On a first visit MLflow opens its assistant over the last columns, until the user closes it.
            page.add_init_script('localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true"')

            page.goto(re.search(r"http://\S+", printed)[0])
            score = page.locator('.ag-cell[col-id*="best/eval_loss"]')
            expect(score).to_be_in_viewport(ratio=1)
            assert float(score.inner_text()) == pytest.approx(best, abs=1e-3)
            for parent, child in itertools.pairwise(re.compile(f"^{name}") for name in ("mine$", "study-", trials[0])):
                cell = page.locator(".ag-cell", has=page.get_by_role("link", name=parent))
                expect(cell).to_be_visible()
                expect(page.get_by_role("link", name=child)).to_have_count(0)
                cell.locator("button").first.click()
                page.screenshot(path=storage.parent / "runs.png")
                expect(page.get_by_role("link", name=child)).to_be_visible()

            expect(page.get_by_text("heads=1", exact=True)).to_be_visible()  # the trial's condition

            page.goto(f"{home}/experiments/1/runs/{ids[trials[0]]}/model-metrics")
            expect(page.get_by_role("heading", name="loss", exact=True).first).to_be_in_viewport()
            page.screenshot(path=storage.parent / "charts.png")

            runs = json.dumps([ids[name] for name in trials])
            page.goto(f'{home}/metric?runs={runs}&metric="loss"&experiments=["1"]&plot_metric_keys=["loss"]')
            expect(page.locator(".scatterlayer .js-line").nth(1)).to_be_attached()
            for name in trials:
                expect(page.get_by_text(f"{name} (loss)")).to_be_visible()

            page.goto(f"{home}/experiments/1/runs/{ids[trials[0]]}/artifacts/review/augmented.png")
            page.wait_for_function("[...document.images].some(image => image.naturalWidth > 1000)")
            expect(
                page.get_by_text(f"benchmark-{next(ids[name] for name in ids if 'speed' in name)[:8]}")
            ).to_be_visible()
            page.goto(f"{home}/experiments/1/runs/{ids[trials[0]]}")
            expect(page.get_by_text(re.compile("^speed/eager-fp32/.*/images_per_second"))).to_be_attached()
            page.goto(home + page.locator('a[href*="/models/m-"]').first.get_attribute("href").removeprefix("#"))
            expect(page.get_by_text("About this logged model")).to_be_visible()

            page.goto(f"{home}/experiments/1/runs/{ids['mine']}/artifacts/report.html")
            report = page.frame_locator("iframe")
            expect(report.get_by_text("Two head counts.")).to_be_visible()
            assert report.locator("img").first.evaluate("image => image.naturalWidth") > 100
            page.screenshot(path=storage.parent / "report.png")

        watcher = Watcher(ui)
        watcher.look()
        ui.send_signal(signal.SIGTERM)
        assert ui.wait(30) == 0
        watcher.until(lambda: not watcher.survivors(), 10)
