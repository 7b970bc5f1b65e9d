"""`results.json`, and the table that the command prints and the report shows."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

from lightning_wgt.audit.verdicts import Findings, membership_attacks
from lightning_wgt.comparison.arms import ARMS, Arm
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.scoring import scores_of_a_constant
from lightning_wgt.comparison.splits import count_units
from lightning_wgt.console import aligned
from lightning_wgt.data.images import ImageSet, inferred_settings, unit_of
from lightning_wgt.data.splits import Splits
from lightning_wgt.pages.rendering import number
from lightning_wgt.tasks import CLASSIFICATION, Task, task_for
from lightning_wgt.tasks.base import ACCURACY, Measure
from lightning_wgt.tasks.scores import Estimate, wilson

FORMAT = 1
MOST_CLASSES_SHOWN = 20
RunResult = dict[str, Any]
_WITH_INTERVALS = (
    "accuracy",
    "balanced_accuracy",
    "auroc",
    "recall",
    "specificity",
    "class_auroc",
    "dice",
    "class_dice",
    "mae",
)
_CLASS_SCORES = (*_WITH_INTERVALS, *(f"{score}_interval" for score in _WITH_INTERVALS), "confusion")


def collect(runs: list[Run], about_releases: dict[str, Any], splits: Splits, listed: ImageSet) -> dict[str, Any]:
    listing = []
    for run in runs:
        own, release = json.loads(run.result_file.read_bytes()), about_releases.get(run.name)
        listing.append({
            "arm": run.arm.name,
            "repeat": run.repeat,
            "accuracy": own.get("accuracy"),
            "epsilon": run.budget and run.budget.epsilon,
            "delta": run.budget and run.budget.delta,
            "seconds": own["seconds"] + (release["seconds"] if release else 0),
            "fid": release and release["fid"],
            "leakage": own["leakage"],
            "recipe": own["recipe"],
            "statement": release["statement"] if release else own.get("statement"),
            # A run from before these were measured has none of them.
            **{name: own[name] for name in (*_CLASS_SCORES, "by", "pretrained", "changes") if name in own},
        })  # fmt: skip
    data = {
        "unit": unit_of(splits.train),
        "train_patients": count_units(listed) if unit_of(splits.train) == "patient" else None,
        "train_images": len(listed),
        "held_back_images": len(listed) - len(splits.train),
        "test_images": len(splits.test),
        "test_patients": count_units(splits.test),
        "classes": splits.train.classes,
        "image_shape": splits.train.image_shape,
        "inferred": inferred_settings(splits.train),
        "multilabel": splits.train.multilabel,
        "task": splits.train.task.key,
        "hygiene": splits.findings,
    }
    devices = max(run.ranks for run in runs)
    setup = {
        "model": next(
            (names[0].split()[0] for own in listing if (names := own.get("pretrained"))), str(runs[0].settings.model)
        ),
        "devices": devices,
        "accelerator": runs[0].accelerator,
    }
    floor = {} if splits.train.task.gives_classes else {"constant": scores_of_a_constant(splits)}
    return {"format": FORMAT, "runs": listing, "data": data, "setup": setup} | floor


@dataclass(frozen=True)
class Row:
    """The repeats of one arm at one ε."""

    runs: list[RunResult]
    test_patients: int
    """Or the test images, where no patients are named."""
    task: Task = CLASSIFICATION
    floor: float | None = None
    """The score of one constant answer, for a task that has no fixed score by chance."""

    @property
    def arm(self) -> str:
        return self.runs[0]["arm"]

    @property
    def about(self) -> Arm:
        return ARMS[self.arm]

    @property
    def epsilon(self) -> float | None:
        return self.runs[0]["epsilon"]

    @property
    def label(self) -> str:
        return self.arm if self.epsilon is None else f"{self.arm} at ε = {self.epsilon:g}"

    def by_site(self) -> list["Row"]:
        """A row for each site that was attacked, with that site's leakage. Rank 0's comes first."""
        attacked = [[run["leakage"], *run["leakage"].get("other_sites", [])] for run in self.runs]
        return [
            replace(self, runs=[run | {"leakage": leakage} for run, leakage in zip(self.runs, site, strict=True)])
            for site in zip(*attacked, strict=False)
        ]

    def values(self, *path: str) -> list[Any]:
        """The value under these nested keys, from each repeat that has one."""
        found = self.runs
        for key in path:
            found = [value[key] for value in found if value.get(key) is not None]
        return found

    def mean(self, *path: str) -> float | None:
        return fmean(values) if (values := self.values(*path)) else None

    def membership_attacks(self) -> dict[str, list[Findings]]:
        """The results of each attack that ran, one for each repeat."""
        attacks: dict[str, list[Findings]] = {}
        for found in self.values("leakage"):
            for name, attack in membership_attacks(found).items():
                attacks.setdefault(name, []).append(attack)
        return attacks

    def estimate(self, key: str, *name: str) -> Estimate | None:
        """The mean score, and a 95% interval for one such model, from the test set's size and the repeats' spread."""
        if not (values := self.values(key, *name)):
            return None
        value, intervals = fmean(values), self.values(f"{key}_interval", *name)
        # Earlier releases stored no interval for the accuracy.
        low, high = (
            map(fmean, zip(*intervals, strict=True)) if intervals else wilson(value, self.test_patients).interval
        )
        training = 1.96 * stdev(values) if len(values) > 1 else 0.0
        low, high = value - math.hypot(value - low, training), value + math.hypot(high - value, training)
        return Estimate(value, [max(low, 0.0), high if self.task.ranking.lower_is_better else min(high, 1.0)])

    def subgroups(self) -> dict[tuple[str, str], "Row"]:
        """By each column and value, a row with the scores of that subgroup."""
        names = [(column, value) for column, values in self.runs[0].get("by", {}).items() for value in values]
        return {name: replace(self, runs=self.values("by", *name)) for name in names}


def measure_of(some: list[Row]) -> Measure:
    """The figure that ranks the rows, and that charts show. A run of the first release has only its accuracy."""
    ranking = some[0].task.ranking
    return ranking if all(row.values(ranking.key) for row in some) else ACCURACY


def with_interval(found: Estimate | None, measure: Measure = ACCURACY) -> str:
    """For a table, whose header gives the unit."""
    if found is None:
        return "–"
    if measure.factor == 1:
        return f"{measure.shown(found.value)} ({'–'.join(map(measure.shown, found.interval))})"
    return f"{100 * found.value:.1f} ({100 * found.interval[0]:.0f}–{100 * found.interval[1]:.0f})"


def table_of_subgroups(outcome: dict[str, Any]) -> list[list[str]]:
    """The header, then a line for each subgroup."""
    measure, each = measure_of(rows(outcome)), {row.label: row.subgroups() for row in rows(outcome)}
    each = {label: own for label, own in each.items() if own}
    lines = [
        [": ".join(name), f"{part.runs[0]['images']:,}"]
        + [with_interval(own[name].estimate(measure.key) if name in own else None, measure) for own in each.values()]
        for name, part in next(iter(each.values()), {}).items()
    ]
    return [[measure.header, "Test images", *each], *lines] if lines else []


def table_of_classes(outcome: dict[str, Any], score: str) -> list[list[str]]:
    """The header, then a line for each class."""
    measured = [row for row in rows(outcome) if row.values(score)]
    names = outcome["data"]["classes"][task_in(outcome).has_masks :]
    lines = [[name, *(with_interval(row.estimate(score, name)) for row in measured)] for name in names]
    title = {
        "recall": "Recall %",
        "specificity": "Specificity %",
        "class_auroc": "AUROC %",
        "class_dice": "Dice %",
    }.get(score, "")
    return [[title, *(row.label for row in measured)], *lines] if measured else []


def confusion_matrix(row: Row, classes: list[str]) -> list[list[str]]:
    """Of the first repeat: the header, then a line for each true class."""
    counts = row.runs[0]["confusion"]
    return [
        ["True \\ predicted", *classes],
        *([name, *map(str, line)] for name, line in zip(classes, counts, strict=True)),
    ]


def rows(outcome: dict[str, Any]) -> list[Row]:
    grouped: dict[tuple[str, float | None], list[RunResult]] = {}
    for run in outcome["runs"]:
        grouped.setdefault((run["arm"], run["epsilon"]), []).append(run)
    task = task_in(outcome)
    floor, data = outcome.get("constant", {}).get(task.ranking.key), outcome["data"]
    return [Row(runs, data.get("test_patients", data["test_images"]), task, floor) for runs in grouped.values()]


def inverts(outcome: dict[str, Any]) -> bool:
    return all(run["leakage"].get("inverts", True) for run in outcome["runs"])


def task_in(outcome: dict[str, Any]) -> Task:
    return task_for(outcome["data"].get("multilabel"), outcome["data"].get("task"))


def _decibels(attack: str, score: str = "psnr") -> Callable[[Row], str]:
    return lambda row: number(row.mean("leakage", "inversion", attack, score))


_LEAKAGE_COLUMNS: dict[str, Callable[[Row], str]] = {
    "Loss AUC": lambda row: number(row.mean("leakage", "membership", "auc"), 3),
    "LiRA AUC": lambda row: number(row.mean("leakage", "membership", "likelihood_ratio", "auc"), 3),
    "DLG dB": _decibels("dlg"),
    "Scale-free dB": _decibels("scale_free"),
    "Control dB": _decibels("scale_free", "held_out_psnr"),
}


def table(outcome: dict[str, Any]) -> list[list[str]]:
    """The header, then a line for each row."""
    features = next((f" ({run['fid']['features']})" for run in outcome["runs"] if run["fid"]), "")
    floor, measure = rows(outcome)[0].floor, measure_of(rows(outcome))
    columns: dict[str, Callable[[Row], str]] = {"Arm": lambda row: row.arm}
    for own in dict.fromkeys([measure, *task_in(outcome).other_measures]):
        columns[own.header] = lambda row, own=own: with_interval(row.estimate(own.key), own)  # type: ignore[misc]
    columns |= {
        "ε": lambda row: f"{row.epsilon:g}" if row.about.is_private else "none",
        f"FID{features}": lambda row: number(row.mean("fid", "value")),
        "Seconds": lambda row: number(row.mean("seconds"), 0),
        **_LEAKAGE_COLUMNS,
    }
    if not any(row.about.synthetic for row in rows(outcome)):
        del columns["FID"]
    columns = {name: cell for name, cell in columns.items() if inverts(outcome) or "dB" not in name}
    lines = [list(columns), *([cell(row) for cell in columns.values()] for row in rows(outcome))]
    return lines if floor is None else [*lines, ["a constant", measure.shown(floor), *["–"] * (len(columns) - 2)]]


def table_of_sites(outcome: dict[str, Any]) -> list[list[str]]:
    """The header, then a line for each site of each arm that has several."""
    columns = _LEAKAGE_COLUMNS | {
        "Worst dB as trained": lambda row: number(
            row.mean("leakage", "inversion_as_trained", "scale_free", "worst_psnr")
        )
    }
    columns = {name: cell for name, cell in columns.items() if inverts(outcome) or "dB" not in name}
    several = [sites for sites in map(Row.by_site, rows(outcome)) if len(sites) > 1]
    lines = [
        [site.label, str(rank), *(cell(site) for cell in columns.values())]
        for sites in several
        for rank, site in enumerate(sites)
    ]
    return [["Arm", "Site", *columns], *lines]


def about_the_total(outcome: dict[str, Any]) -> str:
    """Whom the total ε protects, and why it may be more than that of the runs in the table."""
    sentences = f"Each ε is for adding or removing one {outcome['data']['unit']}."
    if count := outcome["abandoned_attempts"]:
        attempts = "1 abandoned attempt" if count == 1 else f"{count} abandoned attempts"
        sentences += f" The total includes {attempts} at training, whose steps count although they gave no result."
    return sentences


def as_text(outcome: dict[str, Any]) -> str:
    task, has_few = task_in(outcome), len(outcome["data"]["classes"]) <= MOST_CLASSES_SHOWN
    classes = table_of_classes(outcome, task.class_score) if has_few else []
    body = [*aligned(table(outcome)), *[""] * bool(classes), *aligned(classes)]
    legend = (
        (
            f"{task.legend} Intervals are at 95%.\n"
            "AUC: membership attacks, by loss and by likelihood ratio; 0.5 is chance."
        )
        + "\ndB: PSNR of images rebuilt from one step at batch size 1. Control: the same against held-out images."
        * inverts(outcome)
    )
    return "\n".join(["", *body, "", legend, *outcome["left_out"]])
