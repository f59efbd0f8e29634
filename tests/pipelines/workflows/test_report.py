"""A workflow's report and the drawing of its graph."""

import base64

from hypothesis import given
from hypothesis import strategies as st
from making import COLOURS, class_folders
from workflow_parts import SCORE, TRAIN, Page

from pipelines.workflows.drawing import draw
from pipelines.workflows.page import without_images


def test_the_report_needs_no_other_file_and_users_text_stays_text(write, run_here, tmp_path):
    nasty = "<script>alert(1)<b>{{ 7 * 7 }}"
    source = class_folders(tmp_path / "source", 8, [*COLOURS, nasty])
    file = write(
        {"about": f"about {nasty}"},
        data={"run": "prepare", "source": str(source)},
        model=TRAIN,
        score=SCORE,
        attention={"run": "analyze", "model": "${model}", "data": "${data}", "images": 2},
        speed={"run": "benchmark", "models": ["${model}@eager"], "no_memory": True, "repeats": 1},
        report={"run": "report", "title": f"title {nasty}"},
    )
    run_here(file)
    page = Page(next(tmp_path.glob("runs/mine/report-*/report.html")))
    assert not page.tags & {"script", "b", "link"} and page.text.count(nasty) == 4
    assert all(heading in page.text for heading in ("Training", "Scores", "Attention: attention", "Speed: speed"))
    assert len(page.links) == 6
    assert all(base64.b64decode(link.removeprefix("data:image/png;base64,"))[1:4] == b"PNG" for link in page.links)

    # What a tracking server gets: the curves, the confusion matrix and the locality by depth.
    whole = next(tmp_path.glob("runs/mine/report-*/report.html")).read_text()
    (sent := tmp_path / "sent.html").write_text(without_images(whole))
    assert len(Page(sent).links) == 3 and "Locality by depth" in Page(sent).text and "One query" not in Page(sent).text


@given(st.lists(st.sets(st.integers(0, 7)), min_size=1, max_size=8))
def test_the_drawn_lines_lead_from_each_stage_to_exactly_its_ancestors(choices):
    needs = [sorted(need for need in chosen if need < number) for number, chosen in enumerate(choices)]
    rows = [
        {"stage": f"s{n}", "run": "x", "status": "new", "needs": [f"s{m}" for m in ms]} for n, ms in enumerate(needs)
    ]
    ancestors, lanes = [], {}
    for number, line in enumerate(draw(rows).splitlines()):
        ancestors.append({a for need in needs[number] for a in (need, *ancestors[need])})
        graph = line.partition(f"  s{number}")[0][::2]
        own = graph.index("○")
        joined = [lanes[lane] for lane, letter in enumerate(graph) if letter in "├┼└┴"]
        joined += [lanes[own]] if own in lanes else []
        assert {a for need in joined for a in (need, *ancestors[need])} == ancestors[number]
        lanes = {lane: lanes[lane] for lane, letter in enumerate(graph) if letter in "│├┼"}
        lanes |= {own: number} if any(number in later for later in needs) else {}
