"""A teacher in the loop, and the average of the weights."""

import pytest
import timm
import torch
import torch.nn.functional as F
from training import Noise, fit, make_trainer

from couplformer import CouplformerError, saved
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import Classification
from couplformer.tasks.classification.distillation import Distillation, feature_error, likeness_error
from couplformer.training.world import World
from couplformer_settings.training import DistillSettings

CLASSES = list("abcdefghij")
BATCH = next(Noise().between(0, 1))


def small(seed=0, **arguments):
    torch.manual_seed(seed)
    return timm.create_model("couplformer_micro", **{"dim": 16, "depths": 2} | arguments)


def taught(student, teacher, size=8, classes=CLASSES, teachers=CLASSES, **settings):
    preprocessing = Preprocessing((size, size), (0.4,) * 3, (0.3,) * 3)
    saved.attach_config(teacher, saved.ModelConfig("", {}, preprocessing, teachers))
    own = Classification(student, Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3), classes=classes)
    return Distillation(own, teacher, DistillSettings(**settings))


def test_each_term_is_its_definition_with_classes_matched_by_name():
    student = small()
    teacher = small(1, num_classes=11)
    teacher.head.weight.data *= 50
    task = taught(student, teacher, teachers=["z", *CLASSES[::-1]], labels=0.5, logits=2, features=3, temperature=4)
    loss = task.loss_with_parts(student, BATCH)

    pixels = BATCH["images"].permute(0, 3, 1, 2) / 255
    ours, theirs = student.forward_features((pixels - 0.5) / 0.25), teacher.forward_features((pixels - 0.4) / 0.3)
    logits = student.forward_head(ours)
    wanted = (teacher.forward_head(theirs)[:, 1:].flip(1) / 4).softmax(1)
    expected = {
        "labels": 0.5 * F.cross_entropy(logits, BATCH["labels"], reduction="sum"),
        "logits": 2 * 16 * (wanted * (wanted / (logits / 4).softmax(1)).log()).sum(),
        "features": 3 * feature_error(ours, theirs).sum(),
    }
    torch.testing.assert_close(loss.parts, expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(loss.total, sum(expected.values()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "size"), [("test_resnet", 64), ("test_vit", 160), ("couplformer_micro", 12)])
def test_any_teachers_features_give_a_loss_that_does_not_depend_on_the_batch(name, size):
    student = small()
    task = taught(student, timm.create_model(name, num_classes=10), size, labels=0, logits=0, features=1)
    whole = task.loss_with_parts(student, BATCH).total
    halves = [{key: value[part] for key, value in BATCH.items()} for part in (slice(3), slice(3, 7))]
    torch.testing.assert_close(sum(task.loss_with_parts(student, half).total for half in halves), whole)
    assert torch.autograd.grad(whole, student.stem.proj.weight)[0].abs().sum() > 0


def test_likeness_ignores_the_basis_of_the_features_and_not_their_places():
    grid = torch.randn(2, 3, 4, 8)
    turned = grid @ torch.linalg.qr(torch.randn(16, 8)).Q.T
    assert likeness_error(grid, turned).max() < 1e-10 < 0.01 < likeness_error(grid, turned.flip(1)).min()


def test_a_grid_of_one_cell_has_no_likeness():
    with pytest.raises(CouplformerError, match="too few cells"):
        likeness_error(torch.randn(2, 4, 4, 8), torch.randn(2, 1, 1, 16))


def test_without_labels_none_is_read_and_the_scores_are_agreement():
    student = small()
    task = taught(student, small(), labels=0)
    task.student.normalise = task.normalise
    assert task.loss_with_parts(student, {"images": BATCH["images"]}).total.item() == pytest.approx(0, abs=1e-6)
    assert task.evaluate([BATCH], World(torch.device("cpu")))["top1"] == 100


def test_a_teacher_that_lacks_a_class_is_refused():
    with pytest.raises(CouplformerError, match="does not know 1 of the classes, such as 'j'"):
        taught(small(), small(), teachers=list("abcdefghiz"))


def test_features_are_caught_under_compile():
    student = small()
    task = taught(student, small(1), features=1)
    compiled = torch.compile(student, backend="aot_eager", fullgraph=True)
    for batch in Noise().between(0, 2):
        torch.testing.assert_close(
            task.loss_with_parts(compiled, batch).parts, task.loss_with_parts(student, batch).parts
        )


def test_the_average_follows_its_rule_and_changes_no_step():
    plain = make_trainer()
    expected = plain.model.head.weight.detach().clone()
    step = plain.train_step

    def averaging(*arguments):
        decay = min(0.3, (1 + plain.step) / (10 + plain.step))
        loss = step(*arguments)
        expected.mul_(decay).add_(plain.model.head.weight.detach(), alpha=1 - decay)
        return loss

    plain.train_step = averaging
    alone = fit(plain).metrics[8]
    averaged = make_trainer(ema=0.3, keep_best="eval_loss")
    scores = fit(averaged).metrics[8]
    torch.testing.assert_close(averaged.model.head.weight, expected, rtol=0, atol=1e-7)
    assert scores["loss"] == alone["loss"] and scores["eval_loss"] != alone["eval_loss"]
    assert averaged.evaluate(list(Noise().between(0, 2)))["eval_loss"] == scores["eval_loss"]


@pytest.mark.parametrize("step", [4, 8])
def test_the_average_resumes_exactly(step):
    straight, resumed = (make_trainer({"stem": "pooled"}, ema=0.9) for _ in range(2))
    resumed.restore(fit(straight).states[step])
    fit(resumed)
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
