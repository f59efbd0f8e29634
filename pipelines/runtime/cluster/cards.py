"""The kinds of GPU in a cluster that the installed PyTorch cannot run on."""

import functools
import logging
import re
from collections.abc import Mapping

log = logging.getLogger(__name__)

RESOURCE_PREFIX = "accelerator_type:"
LABEL = "ray.io/accelerator-type"
APPLE = r"M\d(-(Pro|Max|Ultra))?"  # one digit, since the M40 and the M60 are NVIDIA's
# Compute capabilities, by the name that Ray gives a card. PyTorch's builds differ only on the oldest and the newest.
CAPABILITIES = {
    "K80": (3, 7),
    "M60": (5, 2),
    "P100": (6, 0),
    "P4": (6, 1),
    "P40": (6, 1),
    "V100": (7, 0),
    "T4": (7, 5),
    "B200": (10, 0),
    "GB200": (10, 0),
}


def unsupported_card(resources: Mapping[str, float]) -> str | None:
    """Name a node's kind of GPU, if PyTorch has no kernels for it."""
    names = (key.removeprefix(RESOURCE_PREFIX) for key in resources if key.startswith(RESOURCE_PREFIX))
    return next(filter(_is_unsupported, names), None)


def avoiding(names: tuple[str, ...]) -> dict[str, str]:
    """Make a label selector for the nodes that have none of these kinds of GPU."""
    return {LABEL: f"!in({','.join(names)})"} if names else {}


@functools.cache
def _is_unsupported(name: str) -> bool:
    if re.fullmatch(APPLE, name):
        log.warning("The cluster's Apple GPUs are left out: Ray Train cannot train on them")
        return True
    if name not in CAPABILITIES:
        return False
    from couplformer.hardware import has_kernels_for

    if has_kernels_for(CAPABILITIES[name]):
        return False
    log.warning("The cluster's %s GPUs are left out: the installed PyTorch has no kernels for them", name)
    return True
