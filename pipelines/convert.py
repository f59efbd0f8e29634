"""Make a Couplformer from one of timm's pretrained Swins.

All of Swin's weights but its windows carry over. With --images, the model is then fitted to give Swin's answers on
those images, which need no labels. Repeat the command to continue a fit that was interrupted.

examples:
  couplformer convert swin_small_patch4_window7_224.ms_in1k --out models/small
  couplformer convert swin_tiny_patch4_window7_224.ms_in22k --out models/22k --coupled 4 --images photos/
"""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from pipelines.runtime.console.options import DEVICE, REQUIRED, CommandOptions, flag, positional
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import UsageError

CORRECTIONS = "corrections.safetensors"


class Options(CommandOptions):
    name: str = positional(REQUIRED, "a Swin of any size", "TIMM_NAME")
    out: str = flag(REQUIRED, "the model folder to make", "DIR")
    coupled: PositiveInt = flag(2, "couple the first N stages, and give the others full attention", "N")
    merge: Literal["concat", "mean"] = flag("concat", "of the coupled stages; mean is faster")
    images: list[str] = flag([], "files or folders to fit on", "IMAGE")
    block_steps: NonNegativeInt | None = flag(None, "for each block (default: 64)", "N")
    steps: NonNegativeInt | None = flag(None, "end to end, of 8 images (default: 1000)", "N")
    refine: str | None = flag(None, "go on from the fit of a model that convert made", "DIR")
    device: str = DEVICE
    overwrite: bool = flag(False, "replace a model or an unfinished fit that is already in DIR")


def run(options: Options) -> Output:
    from pipelines.predicting.listing import image_files
    from pipelines.runtime.locations import output_location

    if not options.images and (options.steps, options.block_steps, options.refine) != (None, None, None):
        raise UsageError("--steps, --block-steps and --refine need --images")
    files = image_files(options.images)
    out = output_location(options.out)
    earlier = _corrections_in(options.refine) if options.refine else None

    from couplformer.conversion import corrections
    from couplformer.conversion.fitting import Effort
    from couplformer.conversion.models import convert, load_swin
    from couplformer.hardware import choose_device
    from couplformer.saved import CONFIG, config_of, model_files
    from pipelines.runtime.training.conversion import check_is_free, checkpoint_in, fit_on_files, remove_leftovers

    device = choose_device(options.device)
    usual_block_steps = 0 if earlier else 64  # fitting each block alone would undo some of an end-to-end fit
    block_steps = usual_block_steps if options.block_steps is None else options.block_steps
    effort = Effort(block_steps, 1000 if options.steps is None else options.steps)
    checkpoint = checkpoint_in(out, options.name, options.coupled, options.merge, effort, files, earlier)
    if not options.overwrite:
        check_is_free(out, checkpoint)
    swin = load_swin(options.name, options.coupled)
    model = convert(swin, options.coupled, options.merge)
    config = config_of(model)
    value: dict[str, Any] = {"out": out.uri, "attention": config.arguments["attention"], "images": len(files)}
    text = f"{out}: a {config.name} whose stages are {', '.join(value['attention'])}"
    results = {}
    if files:
        student = convert(swin, options.coupled, options.merge)
        fitted, agreement = fit_on_files(student, swin, files, effort, device, checkpoint, earlier)
        results[CORRECTIONS] = fitted
        model.load_state_dict(corrections.corrected(model.state_dict(), fitted))
        if agreement:
            value |= {"agreement": agreement.percent, "held_out": agreement.images}
            text += f"\nIt gives Swin's answer for {agreement.percent:.1f}% of {agreement.images} held-out images."
    else:
        text += "\nIt is not fitted, and less accurate than it could be: add --images."
    if not checkpoint.is_file():
        checkpoint.write(b"")  # until the model is whole, this marks the folder as this command's
    for name in (CONFIG, CORRECTIONS):  # an earlier model's must not be taken for this one's
        (out / name).remove()
    for name, content in (results | model_files(model, config)).items():
        (out / name).write(content)
    remove_leftovers(out)
    return Output(value, text)


def _corrections_in(folder: str) -> bytes:
    from data_prep.files import Location

    file = Location.of(folder) / CORRECTIONS
    if not file.is_file():
        raise UsageError(f"{folder} has no {CORRECTIONS}: --refine takes a folder that convert made with --images")
    return file.read()


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
