"""Copies of a finished run with other settings and scores."""

import json
import shutil

import yaml


def variant(source, target, top1=None, seed=0, **train):
    """A copy of a run, as if it had had these settings and this score."""
    shutil.copytree(source, target)
    recipe, result = yaml.safe_load((target / "recipe.yaml").read_text()), target / "result.json"
    (target / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"seed": seed, "train": recipe["train"] | train}))
    result.write_text(json.dumps(json.loads(result.read_text()) | {"top1": top1})) if top1 else result.unlink()
    return target
