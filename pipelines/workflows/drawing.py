"""A workflow's graph as text, in the manner of `git log --graph`."""

from typing import Any

from pipelines.runtime.console.output import printable

MARKS = {"cached": "●", "done": "●", "failed": "✗"}


def draw(rows: list[dict[str, Any]]) -> str:
    """Draw a row for each stage: its part of the graph, its name, its kind and its status."""
    needs = _direct_needs(rows)
    columns = [_graph(rows, needs), [row["stage"] for row in rows], [row["run"] for row in rows]]
    widths = [max(map(len, column)) for column in columns]
    lines = []
    for number, row in enumerate(rows):
        status = row["status"]
        if status == "waits":
            status += f" for {', '.join(needs[row['stage']])}"
        if "error" in row:
            status += f": {printable(' '.join(row['error'].split())[:500])}"
        cells = [column[number].ljust(width) for column, width in zip(columns, widths, strict=True)]
        lines.append("  ".join([*cells, status]))
    return "\n".join(lines)


def _graph(rows: list[dict[str, Any]], needs: dict[str, list[str]]) -> list[str]:
    """Give each stage a lane that runs down to the last stage that needs it."""
    last_use = {need: number for number, row in enumerate(rows) for need in needs[row["stage"]]}
    lanes: list[str | None] = []  # the stage in each lane above this row
    lines = []
    for number, row in enumerate(rows):
        joined = [lanes.index(need) for need in needs[row["stage"]]]
        below = [name if name and last_use.get(name, -1) > number else None for name in lanes] + [None]
        own = below.index(None, max(joined, default=0))
        cells = []
        for lane, name in enumerate([*lanes, None][: max(len(lanes), own + 1)]):
            filler = "─" if joined and min(joined) <= lane < own else " "
            if lane == own:
                letter = MARKS.get(row["status"], "○")
            elif lane not in joined:
                letter = "│" if name else filler
            elif lane == min(joined):
                letter = "├" if below[lane] else "└"
            else:
                letter = "┼" if below[lane] else "┴"
            cells.append(letter + filler)
        lines.append("".join(cells).rstrip())
        below[own] = row["stage"] if row["stage"] in last_use else None
        lanes = below if below[-1] else below[:-1]
    return lines


def _direct_needs(rows: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Drop the edges that others imply, or the report would have a line to every stage."""
    above: dict[str, set[str]] = {}
    direct = {}
    for row in rows:
        implied = {earlier for need in row["needs"] for earlier in above[need]}
        above[row["stage"]] = implied | set(row["needs"])
        direct[row["stage"]] = [need for need in row["needs"] if need not in implied]
    return direct
