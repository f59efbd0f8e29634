"""Score a model on one split of a data set.

examples:
  couplformer evaluate runs/quickstart --data digits
  couplformer evaluate runs/my-run --data shards/photos --split test --json
  couplformer evaluate resnet18.a1_in1k --data imagenet/val --split all
"""

import argparse

from pipelines.runtime import arguments
from pipelines.runtime.output import Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--data", required=True, metavar="DIR", help="a prepared set, or a source to prepare")
    parser.add_argument("--split", help="train, val, test or all (default: val, else test, else all)")
    parser.add_argument(
        "--int8", action="store_true", help="score optimize_for_inference(model, int8=True), on the CPU"
    )
    arguments.add_inference(parser)


def run(options: argparse.Namespace) -> Output:
    from couplformer import optimize_for_inference
    from couplformer.hardware import choose_device
    from pipelines.runtime.data import open_data
    from pipelines.runtime.evaluation import evaluate_model
    from pipelines.runtime.models import open_model
    from pipelines.runtime.places import storage_location

    model, device = open_model(options.model, options.storage, options.trust_code), choose_device(options.device)
    if options.int8:
        model, device = optimize_for_inference(model, int8=True), choose_device("cpu")
    data = open_data(options.data, storage_location(options.storage))
    scores = evaluate_model(model, data, options.split, options.batch_size, device)
    return Output(scores, "Top-1 {top1:.2f}%, top-5 {top5:.2f}% on {count} images ({split})".format(**scores))


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
