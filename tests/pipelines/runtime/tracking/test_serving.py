"""The MLflow model behind MLflow's scoring server."""

import base64
import json
import os
import re
import shutil
import subprocess

import mlflow.pyfunc
import pandas as pd
import pytest
import requests
from making import BIN, COLOURS, ROOT, encoded, picture
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from servers import free_port, running, web_server
from small_models import CONFIGS, saved

import couplformer
from data_prep.files import Location
from pipelines.runtime.tracking.packaging import write_mlflow_model

FILES = [encoded(picture(colour, (40, 30)), "JPEG") for colour in COLOURS.values()]
TEXTS = [base64.b64encode(content).decode() for content in FILES]


def every_form(texts):
    """Yields each content type and body that MLflow's server takes for these images."""
    records = [{"image": text} for text in texts]
    table = pd.DataFrame({"photo": texts})
    bodies = [
        *({key: value} for key in ("inputs", "instances") for value in (texts, records, {"image": texts})),
        *({key: [[text] for text in texts]} for key in ("inputs", "instances", "dataframe_records")),
        {"instances": [{"b64": text} for text in texts]},
        {"instances": [{"image": {"b64": text}} for text in texts]},
        {"dataframe_records": [{"id": 7} | record for record in records]},
        {"dataframe_records": texts},
        {"dataframe_split": table.to_dict("split")},
        {"dataframe_split": {"data": [[text] for text in texts]}},
    ]
    if len(texts) == 1:
        bodies += [{"inputs": texts[0]}, {"inputs": records[0]}]
    yield from (("application/json", json.dumps(body).encode()) for body in bodies)
    yield from (("text/csv", table.to_csv(index=index).encode()) for index in (False, True))
    yield "application/vnd.apache.parquet", table.to_parquet()


def strict(reply):
    """A browser's parser would refuse NaN."""
    return json.loads(reply, parse_constant=pytest.fail)["predictions"]


@pytest.fixture
def post(request, tmp_path, monkeypatch):
    """Sends a body to the scoring server's own handler, with a small model of the task behind it."""
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is restored, to which MLflow adds the model's code
    config = CONFIGS[getattr(request, "param", "classification")]
    write_mlflow_model(Location.of(saved(config, tmp_path / "model")), tmp_path / "logged")
    model = mlflow.pyfunc.load_model(str(tmp_path / "logged"))

    def send(kind, body):
        return strict(scoring_server.invocations(body, kind, model, model.metadata.get_input_schema()).response)

    send.json = lambda **body: send("application/json", json.dumps(body))
    return send


@pytest.mark.parametrize("post", ["classification", "multilabel", "segmentation", "detection"], indirect=True)
def test_each_form_gets_the_same_rows_and_a_broken_image_only_its_own(post):
    broken = ["not base64!", None, TEXTS[0][:200], ""]
    for texts in ([TEXTS[0]], [TEXTS[0], *broken, TEXTS[1]]):
        replies = [post(*form) for form in every_form(texts)]
        answers = [[row | {"error": bool(row["error"])} for row in rows] for rows in replies]
        assert all(rows == answers[0] for rows in answers)
        assert sum(row["error"] for row in answers[0]) == len(set(texts) & set(broken))

    params = {"min_score": 0.05}  # so that a new detector finds something; the other tasks ignore it
    rows = post.json(inputs=texts, params=params)
    failed = [row.get("image", place) for place, row in enumerate(rows) if row["error"]]
    assert failed == [1, 2, 3, 4] and rows[0]["error"] is None and rows[-1]["error"] is None
    assert rows[0] == post.json(inputs=texts[:1], params=params)[0] != rows[-1]


def test_base64_may_be_wrapped_or_a_data_url(post):
    forms = [base64.encodebytes(FILES[0]).decode(), base64.urlsafe_b64encode(FILES[0]).decode()]
    scores = [row["score"] for row in post.json(inputs=[TEXTS[0], f"data:image/jpeg;base64,{TEXTS[0]}", *forms])]
    assert scores == pytest.approx(scores[:1] * 4) and post.json(inputs=[]) == []


def test_a_request_that_would_lose_images_is_refused(post):
    with pytest.raises(MlflowException, match="must start with a heading"):
        post("text/csv", "\n".join(TEXTS))
    with pytest.raises(MlflowException, match="must be named 'image'"):
        post.json(dataframe_split={"data": [TEXTS]})
    with pytest.raises(MlflowException, match="top must be positive"):
        post.json(inputs=TEXTS, params={"top": 0})


@pytest.mark.parametrize("post", ["detection"], indirect=True)
def test_a_score_in_percent_is_refused(post):
    with pytest.raises(MlflowException, match="from 0 to 1"):
        post.json(inputs=TEXTS, params={"min_score": 50})


@pytest.mark.slow
def test_a_real_server_answers_as_the_predictor_and_reads_no_path_or_url(finished_run, tmp_path):
    run_id, port = json.loads((finished_run / "result.json").read_text())["mlflow_run_id"], free_port()
    manual = (ROOT / "docs/guides/deployment.md").read_text().replace("<run id>", run_id).replace("5001", str(port))
    command = re.search(r"^mlflow models serve .*", manual, re.MULTILINE)[0].split()
    store = f"sqlite:///{finished_run.parent}/mlflow.db"
    variables = os.environ | {"MLFLOW_TRACKING_URI": store, "PATH": f"{BIN}:{os.environ['PATH']}"}
    (tmp_path / "cat.jpg").write_bytes(FILES[0])
    expected = couplformer.Predictor(finished_run)(FILES)
    with running(command, port, env=variables, cwd=tmp_path), web_server(tmp_path) as web:
        places = ["cat.jpg", str(tmp_path / "cat.jpg"), (tmp_path / "cat.jpg").as_uri(), f"{web.url}/cat.jpg"]
        for kind, body in every_form([*TEXTS, *places]):
            reply = requests.post(f"http://127.0.0.1:{port}/invocations", body, headers={"Content-Type": kind})
            assert reply.status_code == 200, reply.text
            rows = strict(reply.text)
            assert [row["label"] for row in rows] == [*COLOURS, *[None] * len(places)]
            for row, answer in zip(rows, expected, strict=False):
                assert row["top"] == [
                    {"label": one.label, "score": pytest.approx(one.score, abs=1e-5)} for one in answer.top
                ]
            assert all("a path or a URL is not read" in row["error"] for row in rows[len(TEXTS) :])
        assert not web.sent and not web.heads

        if not shutil.which("curl"):
            pytest.skip("the manual's request needs curl")
        curl = re.search(r"```sh\n(echo .*?)```", manual, re.DOTALL)[1].replace(": 3}", ": 2}")
        [row] = strict(subprocess.check_output(["bash", "-c", curl], cwd=tmp_path))
        assert [one["label"] for one in row["top"]] == [one.label for one in expected[0].top[:2]]
