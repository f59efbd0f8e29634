"""Apple's GPUs have no float64. The meta device stands in for one."""

import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training import Noise, make_trainer

from couplformer.analysis.capture import measure_locality
from couplformer.training.loop import on_device
from couplformer.training.world import World

DEVICE = torch.device("meta")


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        result = operator(*args, **kwargs)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            assert not (tensor.is_meta and tensor.dtype == torch.float64), operator
        return result


def test_a_steps_passes_scoring_and_locality_need_no_float64_on_the_device(monkeypatch):
    trainer = make_trainer()
    trainer.model.to(DEVICE)
    trainer.world = World(DEVICE)
    batch = next(Noise().between(0, 1))
    monkeypatch.setattr(World, "sum", lambda self, tensor: tensor)
    with LikeMps():
        trainer.rehearse(batch)
        assert trainer.task.evaluate([on_device(batch, DEVICE)], trainer.world)["count"] == 7
        assert World(DEVICE, size=2).first_ranks(lambda: 0.1) == 0.1
        model = timm.create_model("couplformer_micro", depths=1).to(DEVICE)
        assert measure_locality(model, [torch.zeros(2, 3, 16, 16, device=DEVICE)])
