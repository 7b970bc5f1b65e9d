"""What every task must get right, and what happens to one that a method does not know."""

import numpy as np
import pytest
import torch
from support import bars

import lightning_wgt as lw
from lightning_wgt.data.images import ImageSet, class_sizes
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.tasks import CLASSIFICATION, MULTILABEL, task_of
from lightning_wgt.tasks.classification import Classification

NUMBERS = {CLASSIFICATION: [[0], [2], [1], [2]], MULTILABEL: [[0, 2], [], [1], [2]]}
each_task = pytest.mark.parametrize("task", NUMBERS, ids=lambda task: task.name)


def labels_of(task):
    return torch.from_numpy(task.encoded(NUMBERS[task], 3))


def sure_logits(task):
    return torch.tensor([[9.0 if number in own else -9.0 for number in range(3)] for own in NUMBERS[task]])


@each_task
def test_labels_keep_their_classes_under_another_numbering(task):
    labels = task.encoded(NUMBERS[task], 3)
    assert task_of(torch.from_numpy(labels)) == task
    reversed_labels = task.renumbered(labels, ["a", "b", "c"], ["c", "b", "a"])
    for number in range(3):
        expected = [number in own for own in NUMBERS[task]]
        assert task.in_class(labels, number).tolist() == task.in_class(reversed_labels, 2 - number).tolist() == expected


@each_task
def test_a_model_that_is_sure_and_right_has_no_loss_and_full_scores(task):
    logits, labels = sure_logits(task), labels_of(task)
    assert task.loss(logits, labels) < 1e-3 < 10 < task.loss(-logits, labels)
    assert torch.equal(task.decided(task.probabilities(logits)), labels)
    found = task.scores(logits, labels.numpy(), "abc", None)
    assert found[task.ranking.key] == found[task.class_score]["c"] == 1


@each_task
def test_the_membership_score_is_the_log_odds_that_the_loss_gives(task):
    logits, labels = torch.randn(4, 3, dtype=torch.float64), labels_of(task)
    chances = torch.stack(
        [(-task.loss(row[None], label[None])).exp() for row, label in zip(logits, labels, strict=True)]
    )
    torch.testing.assert_close(task.membership_score(logits, labels), chances.logit())


@each_task
def test_one_record_s_labels_follow_from_the_gradient_at_any_scale(task):
    for label in labels_of(task):
        logits = torch.randn(1, 3, requires_grad=True)
        task.loss(logits, label[None]).backward()
        found = task.labels_from_slope(0.01 * logits.grad[0], task.probabilities(logits.detach())[0], 1)
        assert torch.equal(found, label[None])


class Grading(Classification):
    name = "grading"


def test_a_new_task_travels_with_its_images_and_is_refused_by_name_where_it_is_not_supported():
    plain = bars()
    images = ImageSet(plain.take(range(80)).numpy(), plain.labels, plain.classes, task=Grading())
    assert (images.subset([0, 79]).task, class_sizes(images).tolist()) == (Grading(), [40, 40])
    with pytest.raises(lw.UsageError, match="'sorted' supports classification, and this data is for grading"):
        split_across_sites(images, 2, "sorted")
    assert np.sum(list(map(len, split_across_sites(images, 2, "shuffled")))) == 80
