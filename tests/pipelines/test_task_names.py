"""No command, sweep or workflow knows a task or a metric by its name. They ask the specification or the table.

Code cannot branch on a name that it never spells, so this looks for the names themselves: in any string, in any
attribute that belongs to one task, and in imports. That also catches a lookup table or a constant kept for later.
"""

import ast
import re

import pytest
from making import ROOT

from pipelines.runtime.config.metrics import METRICS
from pipelines.runtime.tasks.registry import TASKS

# The loop measures these for every task, so a progress line may name them.
OF_THE_LOOP = {"loss", "images_per_second"}
NAMES = {*TASKS, *METRICS} - OF_THE_LOOP
BY_CLASS = tuple(prefix for task in TASKS.values() for prefix in task.by_class)
ONE_TASKS_FIELDS = {"detection", "detector", "masks", "threshold", "category_ids", "decide"}
ONE_TASKS_MODULES = re.compile(rf"couplformer\.tasks|\.detector\b|_detector\b|\.tasks\.({'|'.join(TASKS)})")
PLACES = ("*.py", "sweeping/*.py", "workflows/*.py", "predicting/*.py", "runtime/training/*.py", "runtime/scoring/*.py")
PLACES += ("runtime/inputs/*.py", "runtime/cluster/*.py", "runtime/storage/*.py", "runtime/console/*.py")


def named_in(source):
    """Yield the line and the text of each place where the source names a task or a metric."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            fields = re.findall(r"{(\w+)", node.value)
            if NAMES & {node.value, *fields} or node.value.startswith(BY_CLASS):
                yield node.lineno, node.value
        elif isinstance(node, ast.Attribute) and node.attr in ONE_TASKS_FIELDS:
            yield node.lineno, node.attr
        elif isinstance(node, ast.Call) and _guesses_from_spelling(node):
            yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            yield from ((node.lineno, path) for path in paths if ONE_TASKS_MODULES.search(path))


def _guesses_from_spelling(call):
    """Find calls such as `metric.endswith("loss")`, whose argument is a part of a metric's name."""
    method = getattr(call.func, "attr", "")
    if method not in ("startswith", "endswith"):
        return False
    parts = [node.value for node in ast.walk(call.args[0]) if isinstance(node, ast.Constant)]
    return any(getattr(name, method)(part) for name in NAMES for part in parts if isinstance(part, str) and part)


@pytest.mark.parametrize("place", PLACES)
def test_no_code_names_a_task_or_a_metric(place):
    files = sorted((ROOT / "pipelines").glob(place))
    assert files
    assert [f"{file.name}:{line}: {text}" for file in files for line, text in named_in(file.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        'if recipe.task == "detection": pass',
        'is_scored = not keys.isdisjoint(("top1", "box_ap"))',
        'TITLES = {"mask_ap": "mask AP"}',
        'text = "Top-1 {top1:.2f}".format(**scores)',
        'sign = -1 if metric.endswith("loss") else 1',
        'digits = 2 if metric.startswith("top") else 3',
        'hidden = key.startswith("recall/")',
        "body = model.backbone if config.detector else model",
        "from couplformer.tasks.classification import Classification",
        "from pipelines.runtime.tasks import detection",
    ],
)
def test_the_search_finds_each_way_of_naming_one(source):
    assert list(named_in(source))
