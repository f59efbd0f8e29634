"""The MLflow UI in a real browser, on what a workflow and its sweep left there."""

import itertools
import json
import re
import shutil
import signal
import subprocess

import pytest
import yaml
from making import BIN, SMALL
from mlflow import MlflowClient
from servers import Watcher, free_port, running

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic", "--no-proxy-server"]

pytestmark = [pytest.mark.slow, pytest.mark.e2e, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture
def storage(photos, tmp_path):
    study = {"run": "sweep", "sweep": "heads.yaml", "data.path": "${data}", "data.holdout": 0.25}
    speed = {"run": "benchmark", "models": ["${study.heads=1-seed=0}@eager"], "no_memory": True, "repeats": 1}
    stages = {"data": {"run": "prepare", "source": str(photos)}, "study": study, "speed": speed}
    stages["report"] = {"run": "report"}
    (tmp_path / "heads.yaml").write_text("{recipe: quickstart, grid: {model.heads: [1, 2]}, max_concurrent: 1}")
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"about": "Two head counts.", "stages": stages}))
    done = subprocess.run([BIN / "couplformer", "workflow", "mine.yaml", *SMALL], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    return tmp_path / "runs"


def test_runs_nest_and_their_curves_pictures_speeds_and_report_display(storage):
    from playwright.sync_api import expect, sync_playwright

    port, found = free_port(), MlflowClient(f"sqlite:///{storage}/mlflow.db").search_runs(["1"])
    ids = {run.info.run_name: run.info.run_id for run in found}
    trials, home = ["heads=1-seed=0", "heads=2-seed=0"], f"http://127.0.0.1:{port}/#"
    expect.set_options(timeout=90_000)
    command = [BIN / "couplformer", "ui", "--storage", storage, "--port", port]
    with running(command, port, stderr=subprocess.PIPE, text=True) as ui:
        printed = next(line for line in ui.stderr if "http://" in line)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
            page = browser.new_page(viewport={"width": 1500, "height": 900})
            page.set_default_timeout(90_000)

            page.goto(re.search(r"http://\S+", printed)[0])
            for parent, child in itertools.pairwise(re.compile(f"^{name}") for name in ("mine$", "study-", trials[0])):
                cell = page.locator(".ag-cell", has=page.get_by_role("link", name=parent))
                expect(cell).to_be_visible()
                expect(page.get_by_role("link", name=child)).to_have_count(0)
                cell.locator("button").first.click()
                page.screenshot(path=storage.parent / "runs.png")
                expect(page.get_by_role("link", name=child)).to_be_visible()

            runs = json.dumps([ids[name] for name in trials])
            page.goto(f'{home}/metric?runs={runs}&metric="loss"&experiments=["1"]&plot_metric_keys=["loss"]')
            expect(page.locator(".scatterlayer .js-line").nth(1)).to_be_attached()
            for name in trials:
                expect(page.get_by_text(f"{name} (loss)")).to_be_visible()

            page.goto(f"{home}/experiments/1/runs/{ids[trials[0]]}/artifacts/review/augmented.png")
            page.wait_for_function("[...document.images].some(image => image.naturalWidth > 1000)")
            expect(page.get_by_text("model", exact=True).first).to_be_visible()
            expect(
                page.get_by_text(f"benchmark-{next(ids[name] for name in ids if 'speed' in name)[:8]}")
            ).to_be_visible()
            page.goto(f"{home}/experiments/1/runs/{ids[trials[0]]}")
            expect(page.get_by_text(re.compile("^speed/eager-fp32/.*/images_per_second"))).to_be_attached()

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
