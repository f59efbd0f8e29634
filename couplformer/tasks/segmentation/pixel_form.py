"""From an image's pixels to its mask inside an ONNX file, tile by tile as in `tiles.py`."""

import numpy as np
import onnx
from onnxruntime import InferenceSession

from couplformer import onnx_pixels, onnx_preprocessing
from couplformer.onnx_graph import Value, inserted, joined, op, stacked
from couplformer.prediction.predictor import Predictor
from couplformer.preprocessing import Picture
from couplformer.saved import ModelConfig

TYPES = (np.uint8, np.float32)  # of the mask and the confidence
SHARE_COMPARED = 0.99  # of the pixels; where two classes are as likely to within rounding, either may win


class MaskFromPixels(onnx_pixels.PixelForm):
    def outputs(self, config: ModelConfig, network: onnx.GraphProto) -> onnx_pixels.Outputs:
        return {"mask": (TYPES[0], ["height", "width"]), "confidence": (TYPES[1], ["height", "width"])}

    def answer(self, config: ModelConfig, network: onnx.GraphProto, pixels: Value, *_: Value) -> list[Value]:
        framed = onnx_preprocessing.frame(pixels, config.preprocessing)
        tile = (config.segmenter or {})["tile"]
        downs, acrosses = (_spans(framed.length(axis), pixels.length(axis), tile) for axis in (0, 1))

        def piece(down: Value, across: Value) -> list[Value]:
            part = framed.part(down[0], down[1]).part(across[0], across[1], axis=1)
            logits = inserted(network, onnx_preprocessing.normalised(part, config.preprocessing))[0][0]
            logits = op.Transpose(logits, perm=[1, 2, 0])
            ys = _places(down, framed.length(0), pixels.length(0))
            xs = _places(across, framed.length(1), pixels.length(1))

            def row(y: Value) -> list[Value]:  # one at a time, since a small tile may answer for a huge image
                resized = _between(_between(logits, y), xs)
                values = op.Gather(np.array(config.category_ids, np.uint8), op.ArgMax(resized, axis=1, keepdims=0))
                return [values, op.ReduceMax(op.Softmax(resized), [1], keepdims=0)]

            return stacked(row, ys)

        return joined(lambda down: joined(lambda across: piece(down, across), acrosses, TYPES, axis=1), downs, TYPES)

    def checked_sizes(self, config: ModelConfig) -> list[tuple[int, int]]:
        """Thin images cross the tiles' seams at little cost."""
        tile = (config.segmenter or {})["tile"]
        short_side = config.preprocessing.short_side or 40
        long_side = max(tile, short_side) + 100
        return [(1, 1), (long_side, short_side), (short_side * 5 // 3, long_side * 5 // 3)]

    def difference(self, session: InferenceSession, predictor: Predictor, picture: Picture) -> float:
        mask, confidence = onnx_pixels.run(session, picture)
        answer = predictor(picture)
        differences = np.where(mask == answer.mask, np.abs(confidence - answer.confidence), 1)
        return float(np.quantile(differences, SHARE_COMPARED))


def _spans(length: Value, wanted_length: Value, tile: int) -> Value:
    """List each tile's start and stop, and those of the answer's pixels that it keeps, if it keeps any."""
    spans = onnx_preprocessing.spans(length, tile)
    kept = op.Round(spans.part(2, 4, axis=1) * wanted_length / length)
    is_used = op.Gather(kept, 0, axis=1) < op.Gather(kept, 1, axis=1)
    return op.Concat(spans.part(0, 2, axis=1), kept, axis=1).where(is_used)


def _places(span: Value, length: Value, wanted_length: Value) -> Value:
    """Find where in a tile each of the answer's pixels lies."""
    centres = (op.Range(span[2], span[3], 1.0) + 0.5) * length / wanted_length
    return (centres - 0.5).at_least(span[0]).at_most(span[1] - 1) - span[0]


def _between(rows: Value, places: Value) -> Value:
    """Interpolate linearly along the first axis."""
    before, after = rows[op.Floor(places)], rows[op.Ceil(places)]
    return before + (after - before) * (places - op.Floor(places)).to(np.float32).column()
