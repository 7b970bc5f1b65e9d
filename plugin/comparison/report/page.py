"""The self-contained HTML report."""

from typing import Any

from lightning_wgt.audit.inversion import TITLES
from lightning_wgt.audit.transcript import ADVERSARIES
from lightning_wgt.comparison import results
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.report import findings, plots
from lightning_wgt.comparison.report.templates import filled
from lightning_wgt.comparison.training import Task
from lightning_wgt.data import hygiene
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.inferred import inferred_in_words
from lightning_wgt.data.pictures import as_png, contact_sheet, examples_by_class
from lightning_wgt.evolution.release.release import Release

_EXAMPLES = 10


def render(outcome: dict[str, Any], tasks: list[Task], private: ImageSet) -> str:
    rows = results.rows(outcome)
    firsts = list(zip(rows, [task for task in tasks if task.repeat == 0], strict=True))
    kinds = dict.fromkeys(attack for row in rows for attack in row.membership_attacks())
    return filled(
        "report.html.jinja",
        outcome,
        findings=findings.in_words(outcome),
        table=results.table(outcome),
        sites=results.table_of_sites(outcome),
        by_class={
            score: results.table_of_classes(outcome, score) for score in ("recall", "specificity", "class_auroc")
        },
        hygiene=hygiene.in_words(outcome["data"]["hygiene"]),
        confusions=[
            (row, results.confusion_matrix(row, private.classes))
            for row in rows
            if "confusion" in row.runs[0] and len(private.classes) <= results.MOST_CLASSES_SHOWN
        ],
        about_the_total=results.about_the_total(outcome),
        arms={row.arm: ARMS[row.arm] for row in rows},
        attacks=TITLES.items(),
        adversaries=ADVERSARIES,
        inferred=inferred_in_words(outcome["data"]["inferred"]),
        by_epsilon=plots.accuracy_against_epsilon(rows) if any(row.epsilon for row in rows) else None,
        by_leakage=plots.accuracy_against_leakage(rows),
        rocs={attack: plots.membership_roc(rows, attack) for attack in kinds},
        real=_sheet(private),
        releases=[(row, _sheet(Release.load(task.release_folder))) for row, task in firsts if task.release_folder],
        attacked=[(row, {file.stem: file.read_bytes() for file in task.folder.glob("*.png")}) for row, task in firsts],
    )


def _sheet(images: ImageSet) -> bytes:
    return as_png(contact_sheet(examples_by_class(images, _EXAMPLES)))
