"""What a target is. Each task is one file, which implements `base.Task`, and one line below."""

import torch

from lightning_wgt.tasks.base import Task
from lightning_wgt.tasks.classification import Classification
from lightning_wgt.tasks.multilabel import Multilabel
from lightning_wgt.tasks.regression import Regression
from lightning_wgt.tasks.segmentation import Segmentation

__all__ = ["CLASSIFICATION", "MULTILABEL", "REGRESSION", "SEGMENTATION", "TASKS", "Task", "task_for", "task_of"]

CLASSIFICATION = Classification()
MULTILABEL = Multilabel()
SEGMENTATION = Segmentation()
REGRESSION = Regression()
TASKS = {task.key: task for task in (CLASSIFICATION, MULTILABEL, SEGMENTATION, REGRESSION)}


def task_for(multilabel: bool | None, key: str | None = None) -> Task:
    """The task that the arguments `multilabel=` and `task=` stand for, and the stored fields of those names."""
    return TASKS[key] if key else MULTILABEL if multilabel else CLASSIFICATION


def task_of(targets: torch.Tensor) -> Task:
    """The task whose `as_targets` gives such a tensor."""
    if targets.ndim > 1:
        return MULTILABEL if targets.ndim == 2 else SEGMENTATION
    return REGRESSION if targets.is_floating_point() else CLASSIFICATION
