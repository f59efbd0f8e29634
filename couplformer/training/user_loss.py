"""A user's loss in place of a task's own."""

from torch import Tensor, nn

from couplformer import user_code
from couplformer.errors import CouplformerError


class UserLoss:
    def __init__(self, reference: user_code.Reference) -> None:
        self.function = user_code.Function(reference)
        call = self.function.call
        if isinstance(call, nn.Module) and any(parameter.requires_grad for parameter in call.parameters()):
            raise CouplformerError(f"{self.function.name} has parameters, and only those of the model are trained")

    def summed(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A mean over the batch would weigh an image by the size of its micro-batch, so it is refused."""
        call = self.function.call
        losses = (call.to(outputs.device) if isinstance(call, nn.Module) else call)(outputs, targets)
        if not isinstance(losses, Tensor) or losses.shape != (len(outputs),):
            got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise CouplformerError(
                f"{self.function.name} must return one number for each image, and gave {got} for {len(outputs)} "
                "images. PyTorch's own losses need reduction='none'."
            )
        return losses.sum()


def user_loss(reference: user_code.Reference | None) -> UserLoss | None:
    return UserLoss(reference) if reference else None
