"""Refuse a misspelt recipe key at once. The typed recipe needs PyTorch, which takes seconds to import."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipelines.runtime.config.keys import flatten, unseen_character
from pipelines.runtime.config.overrides import nest, parse_overrides
from pipelines.runtime.config.yaml_files import read_yaml
from pipelines.runtime.errors import UsageError

# The keys of `Recipe`, by section. A test keeps the two the same.
SECTIONS = {
    "": "name storage seed task",
    "data": (
        "path image_size crop_pct fit mean std holdout draw balanced ignore loader_workers decode "
        "shuffle_window cache_gb"
    ),
    "model": "name init",
    "detection": "masks min_scale channels smallest_anchor proposals sampled_boxes max_objects",
    "segmentation": "head channels short_side min_scale max_scale tile",
    "augment": (
        "crop crop_padding crop_min_area flip auto_augment rand_augment color_jitter erase mixup cutmix "
        "mix_probability label_smoothing"
    ),
    "distill": "teacher labels logits features temperature",
    "train": (
        "epochs max_steps batch_size micro_batch_size optimizer schedule lr min_lr warmup_epochs "
        "warmup_steps lr_drops weight_decay clip_grad layer_decay image_scales ema freeze_backbone class_weights "
        "threshold keep_best best_mode patience precision backend compile grad_checkpointing log_every "
        "eval_every checkpoint_minutes keep_checkpoints"
    ),
    "analysis": "track images",
    "ray": "address workers gpu cpus_per_worker max_failures wait_minutes hang_minutes",
    "mlflow": "uri experiment tags register",
}
OPEN_SECTIONS = ("model",)  # which takes any argument of the named model
KEYS = [
    key
    for section, names in SECTIONS.items()
    for key in ([section, *(f"{section}.{name}" for name in names.split())] if section else names.split())
]


def check_spelling(source: str, overrides: Sequence[str]) -> None:
    """Check the keys of the overrides, and those of `source` if it is a file."""
    file = Path(source).expanduser()
    written = read_yaml(source, file.parent, "recipe")[1] if file.is_file() else {}
    written.pop("extends", None)
    given = [key for tree in (written, parse_overrides(overrides)) for key in flatten(nest(tree))]
    if wrong := [key for key in dict.fromkeys(given) if not _is_known(key)]:
        raise UsageError("\n".join(unknown_key(key, KEYS) for key in wrong))


def _is_known(key: str) -> bool:
    section, *rest = key.split(".")
    return section in OPEN_SECTIONS or (".".join([section, *rest[:1]]) if section in SECTIONS else section) in KEYS


def unknown_key(key: str, known: list[str]) -> str:
    unseen = f" It holds {found}." if (found := unseen_character(key)) else ""
    meant = _meant(key, known)
    return f"{key} is not a known key.{unseen}" + (f" Did you mean {meant}?" if meant else "")


def _meant(key: str, known: list[str]) -> str | None:
    section, _, last = key.rpartition(".")
    if same_ending := [other for other in known if other.rsplit(".", 1)[-1] == last]:
        return _closest(key, same_ending) or same_ending[0]
    if last == "learning_rate":  # no measure of spelling gets from this to `lr`
        return "train.lr"
    siblings = {other.rsplit(".", 1)[-1]: other for other in known if other.rpartition(".")[0] == section}
    return siblings.get(_closest(last, siblings) or "") or _closest(key, known)


def _closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)), None)
