import pytest
import torch

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.detection.model import Detector
from couplformer.tasks.detection.training import Detection
from couplformer.training.loop import Trainer
from couplformer.training.world import World
from couplformer_settings.training import TrainSettings


@pytest.mark.slow
def test_a_compiled_detector_is_not_compiled_again_for_each_size():
    graphs = []

    def note(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = Detector("couplformer_micro", {"dim": 8, "depths": [1, 1], "heads": 1}, 2, masks=False, channels=8)
    task = Detection(model, Preprocessing((256, 256), (0.5,) * 3, (0.25,) * 3, fit="within"))
    torch.compiler.reset()
    trainer = Trainer(task, TrainSettings(batch_size=2, compile=True), World(torch.device("cpu")), seed=0)
    counts = []
    with torch.compiler.set_stance(force_backend=note):
        for height, width in [(70, 130), (75, 140), (200, 135), (133, 260)]:
            images = [torch.zeros(height - less, width + less, 3, dtype=torch.uint8) for less in (0, 2)]
            boxes, labels = [torch.tensor([[2.0, 2, 30, 30]])] * 2, [torch.ones(1, dtype=torch.long)] * 2
            assert trainer.train_step({"images": images, "boxes": boxes, "labels": labels}, 1e-4).isfinite()
            counts.append(len(graphs))
    assert counts[0] > 0 and counts[-1] == counts[0]
