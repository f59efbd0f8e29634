"""What a task hands the training loop for one batch."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Loss:
    """`total` is what training minimises. `parts` are its terms by name, each reported as the metric `loss/NAME`.

    Every batch of a run must have the same parts. A loss with only one term needs none.
    """

    total: Tensor
    parts: dict[str, Tensor] = field(default_factory=dict)
