import subprocess
import sys

import pytest

from pipelines.runtime.config.metrics import best_mode, metric_named


@pytest.mark.parametrize(
    ("name", "asked", "mode"),
    [
        ("top1", "auto", "max"),
        ("eval_loss", "auto", "min"),
        ("last_eval_loss", "auto", "min"),
        ("eval_loss", "max", "max"),
        ("recall/hair_loss", "auto", "max"),
    ],
)
def test_the_table_says_which_way_is_better_unless_the_user_does(name, asked, mode):
    assert best_mode(name, asked) == mode


def test_each_metric_is_printed_in_its_own_form():
    top1 = metric_named("top1")
    assert (top1.title, top1.phrase(97.254), top1.number(1, 0.5, "+")) == ("top-1 (%)", "top-1 97.25%", "+1.00 ± 0.50")
    assert metric_named("box_ap").phrase(0.5) == "box AP 0.500"
    assert metric_named("recall/cat").phrase(1) == "recall/cat 1.000"


def test_runs_ranks_by_the_table_without_torch(finished_run):
    script = "import sys; from pipelines.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    words = ["runs", "--storage", finished_run.parent, "--sort", "eval_loss"]
    printed = subprocess.check_output([sys.executable, "-c", script, *words], text=True)
    assert printed.replace(" ", "").startswith("|run|eval_loss|top1|macro_f1|")
