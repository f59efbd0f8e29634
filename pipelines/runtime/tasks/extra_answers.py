"""What `predict` adds to the answers when asked: a file of embeddings, and heat maps."""

import io

import pyarrow as pa

from couplformer.prediction.predictor import Predictor
from data_prep.files import Location
from data_prep.names import printable
from data_prep.writer import parquet_bytes
from pipelines.runtime.console.progress import progress
from pipelines.runtime.tasks.on_backbone import output_names
from pipelines.runtime.tasks.specification import Row


def write_embeddings(file: Location, predictor: Predictor, rows: list[Row]) -> None:
    """Write a Parquet table with each row's `image` and its `embedding`."""
    images = [row["image"] for row in rows]
    parts = []
    with progress(len(images)) as update:
        for start in range(0, len(images), predictor.batch_size):
            found = predictor.embed(images[start : start + predictor.batch_size])
            parts.append(pa.FixedSizeListArray.from_arrays(found.ravel(), found.shape[1]))
            update(start + len(found), f"embedded {start + len(found)}/{len(images)} images")
    table = pa.table({"image": list(map(printable, images)), "embedding": pa.chunked_array(parts)})
    file.write(parquet_bytes(table))


def write_heat_maps(folder: Location, predictor: Predictor, rows: list[Row]) -> None:
    """Draw what decided each row's answer, and note the file in the row."""
    names = output_names([row["image"] for row in rows])
    with progress(len(rows)) as update:
        for done, row in enumerate(rows, 1):
            explanation = predictor.explain(row["image"])
            content = io.BytesIO()
            explanation.picture.save(content, "PNG")
            file = folder / f"{names[row['image']]}.heat.png"
            file.write(content.getvalue(), durable=False)
            row |= {"explained": explanation.label, "heat_map": file.uri}
            update(done, f"explained {done}/{len(rows)} images")
