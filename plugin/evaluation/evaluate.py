"""From a model or its predictions, and labelled images, to `results.json` and `report.html`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.console import progress
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.reading import require_apart
from lightning_wgt.data.subgroups import subgroups_in
from lightning_wgt.errors import UsageError
from lightning_wgt.evaluation import page
from lightning_wgt.evaluation.class_scores import ClassScorer
from lightning_wgt.evaluation.resampling import with_intervals
from lightning_wgt.evaluation.scored_images import ClinicalSetting, ScoredImages, of_a_model, of_predictions
from lightning_wgt.files import make_folder, write_file
from lightning_wgt.tasks.names import in_natural_order

FORMAT, KIND = 1, "evaluation"
RESULTS, REPORT = "results.json", "report.html"
_SHARES = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "ppv", "npv", "auroc", "dice")


def evaluate(
    source: str,
    out: Path,
    reading: ReadOptions,
    *,
    model: Path | None = None,
    predictions: Path | None = None,
    by: Sequence[str] = (),
    split: str | None = None,
    positive: str | None = None,
    prevalence: Mapping[str | None, float] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Returns the content of `results.json`."""
    _require_usable(out)
    require_apart(out, source, reading)
    setting = ClinicalSetting(positive, prevalence or {})
    if model is not None:
        images, score = of_a_model(model, source, reading, split, setting, device)
    else:
        assert predictions is not None
        images, score = of_predictions(predictions, source, reading, split, setting)
    subgroups = subgroups_in(images.reader.catalog, images.records, by)
    make_folder(out, private=True)
    scorer, patients = score(), images.patients()

    def scores_of(rows: NDArray[np.int64]) -> dict[str, Any]:
        found = with_intervals(scorer, rows, patients, _SHARES)
        return found | ({"curves": scorer.curves(rows)} if isinstance(scorer, ClassScorer) else {})

    everyone = np.arange(len(patients))
    results = {"format": FORMAT, "kind": KIND, **_about(images, model or predictions, scorer), **scores_of(everyone)}
    for name, own in results["by_class"].items() if isinstance(scorer, ClassScorer) else ():
        own["curves"] = scorer.curves(everyone, name)
    results["by"] = {
        column: {
            name: scores_of(np.flatnonzero(names == name))
            for name in progress(in_natural_order(names.tolist()), "Scoring subgroups")
        }
        for column, names in subgroups.items()
    }
    report = page.render(results, scorer)
    write_file(out / RESULTS, json.dumps(results, indent=1, allow_nan=False).encode())
    write_file(out / REPORT, report.encode(errors="replace"))
    return results


def _about(images: ScoredImages, scored: Path | None, scorer: Any) -> dict[str, Any]:
    about = {"scored": str(scored), "data": images.reader.name, "splits": images.splits, "notes": images.notes}
    about |= {"task": images.reader.options.target.key, "classes": images.classes, "distance_unit": images.unit}
    if isinstance(scorer, ClassScorer):
        return about | {"positive": scorer.positive, "prevalence": dict(scorer.prevalence)}
    return about


def _require_usable(out: Path) -> None:
    """A comparison's files have the same names, and cannot be made again without its budget."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((out / RESULTS).read_bytes())["kind"] == KIND:
            return
    if (out / RESULTS).exists() or (out / REPORT).exists() or out.is_file():
        raise UsageError(f"{out} holds something other than an earlier evaluation. Choose another --out.")
