"""What a classifier says about one image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from couplformer.prediction.answerer import LabelAnswerer, Row
from couplformer.pretrained import readable
from couplformer.saved import ModelConfig


@dataclass(frozen=True)
class Candidate:
    label: str
    score: float


@dataclass(frozen=True)
class Classified:
    label: str
    score: float
    top: list[Candidate]  # the likeliest classes; under a threshold, `label` need not be the first


class ClassAnswerer(LabelAnswerer):
    served_options = ("top",)

    def from_outputs(self, outputs: Tensor, config: ModelConfig, top: int) -> Classified:
        label = self.main_label(outputs, config)
        scores = outputs.softmax(0)
        likeliest = scores.topk(min(top, len(scores))).indices.tolist()
        candidates = [Candidate(config.classes[one], float(scores[one])) for one in likeliest]
        return Classified(config.classes[label], float(scores[label]), candidates)

    def main_label(self, logits: Tensor, config: ModelConfig) -> int:
        return int(config.decide(logits))

    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        return logits[:, label] - torch.cat([logits[:, :label], logits[:, label + 1 :]], 1).logsumexp(1)

    def text(self, row: Row) -> str:
        others = [one for one in row["top"] if one["label"] != row["label"]]
        return ", ".join(f"{readable(one['label'])} {one['score']:.1%}" for one in [row, *others])

    def csv_lines(self, row: Row) -> list[Row]:
        line = {key: row.get(key) for key in ("image", "label", "score", "error")}
        for rank, one in enumerate(row.get("top", ()), 1):
            line[f"top{rank}_label"] = one["label"]
            line[f"top{rank}_score"] = one["score"]
        return [line]

    def served_lines(self, row: Row) -> list[Row]:
        return [{"label": row["label"], "score": row["score"], "top": row["top"]}]
