"""`results.json`, and the table that the command prints and the report shows."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from lightning_wgt.audit.verdicts import Findings, membership_attacks
from lightning_wgt.comparison.arms import ARMS, Arm
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.scoring import scores_of_a_constant
from lightning_wgt.comparison.splits import count_units
from lightning_wgt.data.images import ImageSet, inferred_settings, unit_of
from lightning_wgt.data.splits import Splits
from lightning_wgt.tasks import CLASSIFICATION, Task, task_for

FORMAT = 1
MOST_CLASSES_SHOWN = 20
RunResult = dict[str, Any]
_WITH_INTERVALS = ("balanced_accuracy", "auroc", "recall", "specificity", "class_auroc", "dice", "class_dice", "mae")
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
            **{name: own[name] for name in (*_CLASS_SCORES, "pretrained", "changes") if name in own},
        })  # fmt: skip
    data = {
        "unit": unit_of(splits.train),
        "train_patients": count_units(listed) if unit_of(splits.train) == "patient" else None,
        "train_images": len(listed),
        "held_back_images": len(listed) - len(splits.train),
        "test_images": len(splits.test),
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
    test_images: int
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

    @property
    def score(self) -> float:
        """The figure by which the rows are compared."""
        return fmean(self.values(self.task.headline.key))

    @property
    def margin(self) -> float:
        """Half of the score's 95% interval, from the size of the test set and the spread of any repeats."""
        values = self.values(self.task.headline.key)
        if intervals := self.values(f"{self.task.headline.key}_interval"):
            sampling = fmean(high - low for low, high in intervals) / 2
        else:  # The Agresti-Coull interval adds two hits and two misses, so that even a perfect score has a margin.
            share = (self.score * self.test_images + 2) / (self.test_images + 4)
            sampling = 1.96 * math.sqrt(share * (1 - share) / (self.test_images + 4))
        training = (
            stats.t.ppf(0.975, len(values) - 1) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
        )
        return math.hypot(sampling, training)


def percent(row: Row, score: str, *name: str) -> str:
    """A score with its 95% interval, both as means over the repeats."""
    if (value := row.mean(score, *name)) is None:
        return "–"
    low, high = (fmean(ends) for ends in zip(*row.values(f"{score}_interval", *name), strict=True))
    return f"{100 * value:.1f} ({100 * low:.0f}–{100 * high:.0f})"


def table_of_classes(outcome: dict[str, Any], score: str) -> list[list[str]]:
    """The header, then a line for each class."""
    measured = [row for row in rows(outcome) if row.values(score)]
    names = outcome["data"]["classes"][task_in(outcome).has_masks :]
    lines = [[name, *(percent(row, score, name) for row in measured)] for name in names]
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
    floor = outcome.get("constant", {}).get(task.headline.key)
    return [Row(runs, outcome["data"]["test_images"], task, floor) for runs in grouped.values()]


def inverts(outcome: dict[str, Any]) -> bool:
    return all(run["leakage"].get("inverts", True) for run in outcome["runs"])


def task_in(outcome: dict[str, Any]) -> Task:
    return task_for(outcome["data"].get("multilabel"), outcome["data"].get("task"))


def number(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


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
    columns: dict[str, Callable[[Row], str]] = {
        "Arm": lambda row: row.arm,
        "Accuracy %": lambda row: f"{100 * row.score:.2f} ± {100 * row.margin:.2f}",
        "Balanced %": lambda row: percent(row, "balanced_accuracy"),
        "AUROC": lambda row: number(row.mean("auroc"), 3),
        "ε": lambda row: f"{row.epsilon:g}" if row.about.is_private else "none",
        f"FID{features}": lambda row: number(row.mean("fid", "value")),
        "Seconds": lambda row: number(row.mean("seconds"), 0),
        **_LEAKAGE_COLUMNS,
    }
    if task_in(outcome).headline.key == "auroc":
        del columns["Accuracy %"]
        columns["AUROC"] = lambda row: f"{row.score:.3f} ± {row.margin:.3f}"
    floor, measure = rows(outcome)[0].floor, task_in(outcome).headline
    if floor is not None:
        title = measure.title[0].upper() + measure.title[1:]
        first = {"Arm": columns["Arm"], title: lambda row: f"{measure.shown(row.score)} ± {measure.shown(row.margin)}"}
        columns = first | dict(list(columns.items())[4:])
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


def _aligned(lines: list[list[str]]) -> list[str]:
    lines = [[cell if cell.isprintable() else repr(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines]


def as_text(outcome: dict[str, Any]) -> str:
    task, has_few = task_in(outcome), len(outcome["data"]["classes"]) <= MOST_CLASSES_SHOWN
    classes = table_of_classes(outcome, task.class_score) if has_few else []
    body = [*_aligned(table(outcome)), *[""] * bool(classes), *_aligned(classes)]
    legend = (
        (
            f"{task.legend} Intervals are at 95%.\n"
            "AUC: membership attacks, by loss and by likelihood ratio; 0.5 is chance."
        )
        + "\ndB: PSNR of images rebuilt from one step at batch size 1. Control: the same against held-out images."
        * inverts(outcome)
    )
    return "\n".join(["", *body, "", legend, *outcome["left_out"]])
