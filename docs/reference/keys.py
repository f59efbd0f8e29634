"""Write keys.md from the recipe's fields: `python docs/reference/keys.py`. A test checks that the page is current."""

import json
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from couplformer_settings.keys import WHOLE_IMAGE, Traits, declared_keys
from pipelines.runtime.config.recipe import Recipe

INTRODUCTION = f"""\
<!-- Written by keys.py from the recipe's fields. Change those, and run: python docs/reference/keys.py -->
# Recipe keys

An operational key, marked °, changes where or how fast a run goes. You may change one when you
[continue a run](../guides/training.md#continuing), and it does not appear in the run's default name.

A key that names tasks is refused by the others. The {WHOLE_IMAGE} tasks are classification and multilabel.
"""
HEADER = ["| key | default | meaning |", "|---|---|---|"]


def page() -> str:
    lines = [INTRODUCTION, *HEADER]
    section = Traits()
    for name, field, traits in declared_keys(Recipe):
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            lines += ["", f"## `{name}`", "", _meaning(field, traits, Traits()), "", *HEADER]
            section = traits
        else:
            mark = " °" if traits.operational else ""
            lines.append(f"| `{name}`{mark} | {_default(field, traits)} | {_meaning(field, traits, section)} |")
    return "\n".join(lines) + "\n"


def _default(field: FieldInfo, traits: Traits) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, {}, ()):
        return traits.unset or "none"
    if isinstance(field.default, str | bool):
        return "`" + json.dumps(field.default).strip('"') + "`"
    return f"{field.default:g}"


def _meaning(field: FieldInfo, traits: Traits, section: Traits) -> str:
    sentences = [str(field.description)]
    sentences += [f"At most {limit.le:,}." for limit in field.metadata if getattr(limit, "le", 1) > 1]
    if traits.tasks != section.tasks:
        sentences.append(f"Tasks: {', '.join(traits.tasks)}.")
    return " ".join(sentences)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
