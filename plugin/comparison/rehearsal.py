"""Trying the user's own code in an arm, before any arm spends."""

import math
import sys
import tempfile
import traceback
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lightning_wgt.audit.leakage_callback import Leakage
from lightning_wgt.comparison.fitting import fit_arm, with_few_units
from lightning_wgt.comparison.runs import Attempt, Run
from lightning_wgt.comparison.scoring import scores_of_the_arm
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import PeerError, UsageError
from lightning_wgt.privacy.statements import GIVEN
from lightning_wgt.synthesis.release.release import made_up_release
from lightning_wgt.weights import weights_of

_BYTES_MADE_UP = 2**26


def rehearse(run: Run, splits: Splits) -> None:
    """Take the user's code through all that its arm will ask of it, for two steps. The model is thrown away."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        run = replace(run, settings=replace(run.settings, out=Path(folder), cohort=None), partition="shuffled")
        release = made_up_release(splits.train, _made_up_images(run, splits.train)) if run.arm.synthetic else None
        if run.attempt is not None:
            run = replace(run, attempt=Attempt([size._replace(source=GIVEN) for size in run.attempt.sizes]))
            splits = with_few_units(run, splits)
        try:
            audits: list[Any] = [Leakage(sys.maxsize, membership_images=0)]
            model, _ = fit_arm(run, splits, release, audits, resumable=True, rehearsing=True)
            if run.checkpoint.exists():
                torch.load(run.checkpoint, weights_only=True)
            scores_of_the_arm(model.trainer, splits.test.subset(range(min(len(splits.test), 8))))
            weights_of(model)
        except PeerError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, UsageError) else f"It failed with {error!r}{_place_of(error)}."
            raise UsageError(f"The arm {run.arm.name} cannot run your code, and nothing was spent. {cause}") from error


def _made_up_images(run: Run, like: ImageSet) -> int:
    """A schedule may fail on a run that is far shorter than the real one."""
    return max(2 * run.schedule(like).batch_size, min(len(like), _BYTES_MADE_UP // math.prod(like.image_shape)))


def _place_of(error: Exception) -> str:
    """The last line of the user's own files that it passed. A rank's traceback does not reach the user."""
    theirs = [own for own in traceback.extract_tb(error.__traceback__) if "site-packages" not in own.filename]
    return next((f" at {own.filename}:{own.lineno}" for own in theirs[::-1] if "lightning_wgt" not in own.filename), "")
