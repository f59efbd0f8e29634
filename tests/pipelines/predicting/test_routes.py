"""Each task's model gives the same answers by every route.

The answers are brought into one form: for each image, a list of names and numbers.
"""

import csv
import dataclasses
import io
import json

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from making import picture
from PIL import Image
from small_models import CLASSES, CONFIGS, saved

import couplformer
from data_prep.files import Location
from pipelines.runtime.tracking.packaging import write_mlflow_model

BOX = ("x", "y", "width", "height")


class Classification:
    def of_fields(self, row):
        return [row["label"], row["score"]]

    def of_lines(self, lines):
        return self.of_fields(*lines)

    def of_onnx(self, logits, labels):
        return [CLASSES[labels[0]], 1 / np.exp(logits[0] - logits[0, labels[0]]).sum()]

    def in_terminal(self, answer):
        return f"{answer.label} {answer.score:.1%}"


class MultiLabel:
    def of_fields(self, row):
        return [*sorted(row["labels"]), *row["scores"].values()]

    def of_lines(self, lines):
        [line] = lines
        labels = json.loads(line["labels"]) if line["labels"].startswith("[") else line["labels"].split("; ")
        return [*sorted(labels), *(line[f"score of {name}"] for name in CLASSES)]

    def of_onnx(self, logits, labels):
        return [*np.array(CLASSES)[labels[0]].tolist(), *(1 / (1 + np.exp(-logits[0])))]

    def in_terminal(self, answer):
        return ", ".join(f"{name} {answer.scores[name]:.1%}" for name in answer.labels)


class Detection:
    def of_fields(self, row):
        return [value for one in row["objects"] for value in (one["label"], one["score"], *one["box"])]

    def of_lines(self, lines):
        return [line[key] for line in lines for key in ("label", "score", *BOX)]

    def of_onnx(self, boxes, labels, scores, masks):
        objects = zip(labels, scores, boxes[:, :2], boxes[:, 2:] - boxes[:, :2], strict=True)
        return [value for label, score, corner, size in objects for value in (CLASSES[label], score, *corner, *size)]

    def in_terminal(self, answer):
        return ", ".join(f"{one.label} {one.score:.1%}" for one in answer.objects)


class Segmentation:
    def of_fields(self, row):
        mask = io.BytesIO(row["mask"]) if isinstance(row["mask"], bytes) else row["mask"]
        return np.ravel(mask if isinstance(mask, np.ndarray) else Image.open(mask)).tolist()

    def of_lines(self, lines):
        return self.of_fields(lines[0])

    def of_onnx(self, logits, masks):
        return masks.ravel().tolist()

    def in_terminal(self, answer):
        return ", ".join(f"{one.label} {one.share:.1%} (score {one.score:.2f})" for one in answer.classes)


FORMS = {
    "classification": Classification(),
    "multilabel": MultiLabel(),
    "detection": Detection(),
    "segmentation": Segmentation(),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", FORMS)
def test_every_route_gives_the_predictors_answers(task, cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is restored, to which MLflow adds the model's code
    form = FORMS[task]
    model = saved(CONFIGS[task], tmp_path / "model")
    files = ["0.png", "1.png"]
    for file, colour in zip(files, [(200, 90, 30), (20, 60, 220)], strict=True):
        picture(colour, (32, 32)).save(file)  # at the model's size, so that the ONNX file needs no resizing
    min_score = {"min_score": 0.05} if task == "detection" else {}  # which is the ONNX file's default

    def run(*words):
        status, out, error = cli("predict", model, *files, *words, *(["--min-score", 0.05] if min_score else []))
        assert status == 0, error
        return out

    answers = couplformer.Predictor(model, **min_score)(files)
    expected = [form.of_fields(dataclasses.asdict(answer)) for answer in answers]
    assert all(expected) and expected[0] != expected[1]
    for file, answer, line in zip(files, answers, run().splitlines(), strict=False):
        assert line.startswith(f"{file}: {form.in_terminal(answer)}")

    found = {"json": list(map(form.of_fields, json.loads(run("--json"))))}
    run("--out", "answers.parquet")
    found["parquet"] = list(map(form.of_fields, pq.read_table("answers.parquet").to_pylist()))
    run("--out", "answers.csv")
    lines = list(csv.DictReader(io.StringIO((tmp_path / "answers.csv").read_text()), quoting=csv.QUOTE_NONNUMERIC))
    found["csv"] = [form.of_lines([line for line in lines if line["image"] == file]) for file in files]

    write_mlflow_model(Location.of(model), tmp_path / "logged")
    served = mlflow.pyfunc.load_model(str(tmp_path / "logged"))
    tables = [served.predict([(tmp_path / file).read_bytes()], min_score or None) for file in files]
    found["mlflow"] = [form.of_lines(table.to_dict("records")) for table in tables]
    assert list(tables[0].columns) == served.metadata.get_output_schema().input_names()
    if min_score:
        assert served.predict([(tmp_path / files[0]).read_bytes()], {"min_score": 1.0}).empty

    assert cli("export", model, "--out", "model.onnx")[0] == 0
    session = onnxruntime.InferenceSession("model.onnx")
    inputs = [CONFIGS[task].preprocessing(Image.open(file))[None] for file in files]
    found["onnx"] = [form.of_onnx(*session.run(None, {"images": images})) for images in inputs]

    for route, of_images in found.items():
        tolerance = 0.01 if (route, task) == ("onnx", "detection") else 1e-5  # the others round a box to 0.01 pixels
        assert of_images == [pytest.approx(one, abs=tolerance) for one in expected], route
