"""A workflow's graph as text, in the manner of `git log --graph`."""

from typing import Any

from pipelines.runtime.console.output import printable

MARKS = {"cached": "●", "done": "●", "failed": "✗"}


def draw(rows: list[dict[str, Any]]) -> str:
    """Each stage has a line that runs down to the last stage that needs it."""
    needs = _direct_needs(rows)
    last_use = {need: number for number, row in enumerate(rows) for need in needs[row["stage"]]}
    lanes: list[str | None] = []
    lines = []
    for number, row in enumerate(rows):
        joined = [lanes.index(need) for need in needs[row["stage"]]]
        after = [name if name and last_use.get(name, -1) > number else None for name in lanes] + [None]
        own = after.index(None, max(joined, default=0))
        cells = []
        for lane, name in enumerate([*lanes, None][: max(len(lanes), own + 1)]):
            is_crossed = bool(joined) and min(joined) <= lane < own
            if lane == own:
                letter = MARKS.get(row["status"], "○")
            elif lane in joined:
                letter = ("├┼" if after[lane] else "└┴")[lane > min(joined)]
            else:
                letter = "│" if name else "─" if is_crossed else " "
            cells.append(letter + ("─" if is_crossed else " "))
        lines.append("".join(cells).rstrip())
        after[own] = row["stage"] if row["stage"] in last_use else None
        lanes = after if after[-1] else after[:-1]

    widths = [max(map(len, texts)) for texts in (lines, [row["stage"] for row in rows], [row["run"] for row in rows])]
    return "\n".join(
        f"{line:{widths[0]}}  {row['stage']:{widths[1]}}  {row['run']:{widths[2]}}  {row['status']}"
        + (f" for {', '.join(needs[row['stage']])}" if row["status"] == "waits" else "")
        + (f": {printable(' '.join(row['error'].split())[:500])}" if "error" in row else "")
        for line, row in zip(lines, rows, strict=True)
    )


def _direct_needs(rows: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Without the edges that others imply, or the report would have a line to every stage."""
    above: dict[str, set[str]] = {}
    direct = {}
    for row in rows:
        implied = {earlier for need in row["needs"] for earlier in above[need]}
        above[row["stage"]] = implied | set(row["needs"])
        direct[row["stage"]] = [need for need in row["needs"] if need not in implied]
    return direct
