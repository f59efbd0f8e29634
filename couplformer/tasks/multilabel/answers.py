"""What a multi-label model says about one image."""

import json
from dataclasses import dataclass

from torch import Tensor

from couplformer.prediction.answerer import LabelAnswerer, Row
from couplformer.pretrained import readable
from couplformer.saved import ModelConfig


@dataclass(frozen=True)
class Labelled:
    labels: list[str]  # those that pass their thresholds, the likeliest first
    scores: dict[str, float]  # of every label


class MultiLabelAnswerer(LabelAnswerer):
    options = ()

    def from_outputs(self, outputs: Tensor, config: ModelConfig, top: int) -> Labelled:
        scores = dict(zip(config.classes, outputs.sigmoid().tolist(), strict=True))
        labels = [name for name, is_given in zip(scores, config.given(outputs).tolist(), strict=True) if is_given]
        return Labelled(sorted(labels, key=scores.__getitem__, reverse=True), scores)

    def main_label(self, logits: Tensor, config: ModelConfig) -> int:
        return int(logits.argmax())

    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        return logits[:, label]

    def text(self, row: Row) -> str:
        return ", ".join(f"{readable(name)} {row['scores'][name]:.1%}" for name in row["labels"]) or "no label"

    def csv_lines(self, row: Row) -> list[Row]:
        line = {"image": row["image"], "labels": "; ".join(row.get("labels", ())), "error": row.get("error")}
        return [line | _score_columns(row)]

    def served_lines(self, row: Row) -> list[Row]:
        labels = [name for name in row["scores"] if name in row["labels"]]
        return [{"labels": json.dumps(labels)} | _score_columns(row)]


def _score_columns(row: Row) -> Row:
    return {f"score of {name}": score for name, score in row.get("scores", {}).items()}
