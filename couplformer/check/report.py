"""The check's result as Markdown, which also reads well in a terminal."""

from typing import Any

from couplformer.benchmark import report as benchmark

LONGEST_CELL = 100  # a cuBLAS kernel's name runs to hundreds of characters
VERDICTS = {
    "ok": "Nothing failed.",
    "incomplete": "Nothing failed, but the time ran out. Repeat the command, which reuses what was compiled, "
    "or raise --minutes.",
    "failed": "A part FAILED. If it is a back end's parity, train with train.backend=eager.",
}


def text(result: dict[str, Any]) -> str:
    lines = []
    for part in result["parts"]:
        lines += [f"## {part['title']}: {part['status']}", ""]
        if "backend" in part:
            lines += [f"Back end: {part['backend']}", ""]
        rows = part.get("rows", [])
        if rows:
            lines += [*(benchmark.row_lines(rows) if part["part"] == "speed" else _table(rows)), ""]
        for each in (part, *rows):
            if "error" in each:
                lines += [each["error"], ""]
    hardware = ", ".join(f"{key} {value}" for key, value in result["hardware"].items())
    return "\n".join([*lines, hardware, f"{VERDICTS[result['verdict']]} The check took {result['seconds']:.0f} s."])


def _table(rows: list[dict[str, Any]]) -> list[str]:
    return benchmark.markdown({key.replace("_", " "): [_cell(key, row[key]) for row in rows] for key in rows[0]})


def _cell(key: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)[:LONGEST_CELL] if key == "kernel" else str(value)
