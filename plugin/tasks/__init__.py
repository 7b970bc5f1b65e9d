"""What a target is. Each task is one file, which implements `base.Task`, and one line below."""

from typing import Any

import numpy as np

from lightning_wgt.tasks.base import Task
from lightning_wgt.tasks.classification import Classification
from lightning_wgt.tasks.multilabel import Multilabel

__all__ = ["CLASSIFICATION", "MULTILABEL", "Task", "task_for", "task_of"]

CLASSIFICATION = Classification()
MULTILABEL = Multilabel()


def task_for(multilabel: bool | None) -> Task:
    """The task that the argument `multilabel=` stands for, and the stored field of that name."""
    return MULTILABEL if multilabel else CLASSIFICATION


def task_of(labels: Any) -> Task:
    """The task of labels that come without one, as those of a user's batch do."""
    return task_for(np.ndim(labels) == 2)
