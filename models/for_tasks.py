"""The ready module of each task."""

from lightning_wgt.models import Classifier, Regressor, Segmenter
from lightning_wgt.tasks import REGRESSION, SEGMENTATION, Task


def module_for(task: Task) -> type[Classifier]:
    kinds: dict[Task, type[Classifier]] = {SEGMENTATION: Segmenter, REGRESSION: Regressor}
    return kinds.get(task, Classifier)
