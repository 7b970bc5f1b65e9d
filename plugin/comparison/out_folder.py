"""A comparison's output folder: its lock, its stored settings, the files of each run, and their total ε."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_wgt.common.files import sole_writer, sync_folder, write_file, write_folder
from lightning_wgt.comparison.settings import DEFAULTS, Settings
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.release.release import MANIFEST
from lightning_wgt.privacy.accounting import epsilon_of
from lightning_wgt.privacy.cohort import Cohort
from lightning_wgt.privacy.events import Budget, Event
from lightning_wgt.privacy.ledger import Ledger

FORMAT = 1
RESULT, SYNTHESIS = "result.json", "synthesis.json"
RESULTS, REPORT, SUMMARY = "results.json", "report.html", "summary.html"
SETTINGS, _OUTBOX = "private/comparison.json", "outbox"
Attempt = dict[int, Ledger]
"""The ledger of each rank of one try at training a private model."""


def require_usable(out: Path, *, resume: bool) -> None:
    has_release = any((folder / MANIFEST).exists() for folder in (out, out / "release"))
    is_comparison = (out / SETTINGS).exists()
    if is_comparison and resume:
        return
    if has_release or is_comparison or any((out / name).exists() for name in (RESULTS, REPORT, SUMMARY)):
        raise UsageError(
            f"{out} already holds a {'release' if has_release else 'comparison'}, and nothing was changed. "
            + ("Pass --resume to go on with it, or choose" if is_comparison else "Choose")
            + " another --out: a second run on the same images spends a second budget."
        )


def require_no_comparison(out: Path) -> None:
    if (out / SETTINGS).exists():
        raise UsageError(f"{out} holds a comparison, which is private. Choose another --out for a release.")


def fixed_settings(settings: Settings, data_digests: list[str]) -> dict[str, Any]:
    """What the folder stores of the settings. A resumed comparison is refused unless it has the same."""
    # A cohort goes by its id, since its folder may move.
    cohort = settings.cohort and Cohort(settings.cohort)._id
    fixed = settings.fixed_on_resume() | {"data": data_digests, "cohort": cohort}
    earlier = earlier_settings(settings.out)
    for name in sorted(earlier, key="data".__eq__):  # Other settings change the data too, and are then the cause.
        if fixed.get(name, earlier[name]) != earlier[name]:
            raise UsageError(
                f"The comparison in {settings.out} had another --{name.replace('_', '-')}. Resume it with the same."
            )
    return fixed


@contextmanager
def locked(settings: Settings, data_digests: list[str]) -> Iterator[None]:
    """Keep other runs out of the folder, and make sure that a resumed comparison has the same settings and data."""
    out, file = settings.out, settings.out / SETTINGS
    with sole_writer(out, file.with_suffix(".lock")):
        require_usable(out, resume=settings.resume)
        fixed = fixed_settings(settings, data_digests)
        _has_spent(out)  # This reads every ledger, so a damaged one is refused before more is spent.
        write_file(file, json.dumps({"format": FORMAT, "settings": fixed}).encode())
        for outbox in out.glob(f"private/*/{_OUTBOX}"):
            _move_out_of(outbox)
        try:
            yield
        except UsageError:
            if not any(out.glob(f"private/*/{RESULT}")) and not _has_spent(out):
                file.unlink()  # There is nothing to resume, so a corrected command may follow.
            raise


def earlier_settings(out: Path) -> dict[str, Any]:
    """The stored settings, or none in a new folder. One that did not exist yet has the value that then held."""
    if not (out / SETTINGS).exists():
        return {}
    stored = DEFAULTS.fixed_on_resume() | {"outsiders": 0.0, "cohort": None} | _stored(out / SETTINGS, "settings")
    # The first release stored the size as it was typed, which may be a single side.
    return stored | {"size": stored["size"] and [stored["size"][0], stored["size"][-1]]}


def deliver(run_folder: Path, files: Mapping[str, bytes]) -> None:
    """Add a finished run's files. They are staged in an outbox, so after a crash a resume finds all of them or none."""
    run_folder.mkdir(parents=True, exist_ok=True)
    write_folder(run_folder / _OUTBOX, files)
    _move_out_of(run_folder / _OUTBOX)


def _move_out_of(outbox: Path) -> None:
    """The result goes first, so that no model appears before it counts in the total ε."""
    for file in sorted(outbox.iterdir(), key=lambda file: file.name != RESULT):
        file.replace(outbox.parent / file.name)
        sync_folder(outbox.parent)
    outbox.rmdir()


def total_epsilon(out: Path, delta: float) -> float | None:
    """The ε of publishing every release and private model in the folder, also those of earlier calls.

    An attempt that was cut short counts with the steps that it took, as it may have left weights or messages behind.
    """
    ledgers: defaultdict[int | None, list[Ledger]] = defaultdict(list, {None: _of_releases(out)})
    for attempt in (*_of_finished_runs(out), *abandoned_attempts(out)):
        for rank, ledger in attempt.items():
            ledgers[rank if len(attempt) > 1 else None].append(ledger)
    largest = max((ledger.budget.epsilon for some in ledgers.values() for ledger in some), default=None)
    if largest is None:
        return None
    # A record is at one site, and the same one in each run, so the total is that of the site where it is largest.
    shared = _tally(ledgers.pop(None))
    tallies = [shared + _tally(own) for own in ledgers.values()] or [shared]
    return math.ceil(100 * max(epsilon_of(tally, Budget(largest, delta)) for tally in tallies)) / 100


def abandoned_attempts(out: Path) -> list[Attempt]:
    """The attempts at a private model that took steps, but that no result names."""
    finished = {ledger.identity for attempt in _of_finished_runs(out) for ledger in attempt.values()}
    attempts: defaultdict[str, Attempt] = defaultdict(dict)
    for path in out.glob("private/*/ledgers/**/*.rank*.jsonl"):
        run, _, rank = path.stem.rpartition(".rank")
        if (ledger := Ledger.copy_of(path)).identity not in finished:
            attempts[run][int(rank)] = ledger
    return [attempt for attempt in attempts.values() if _tally(attempt.values())]


def _of_finished_runs(out: Path) -> list[Attempt]:
    """The ledgers are looked up by the names in each result, so that a deleted one is an error and not a lower ε."""
    attempts = []
    for result in out.glob(f"private/*/{RESULT}"):
        if state := _stored(result, "dpsgd"):
            names = [f"{state['run']}.rank{rank}.jsonl" for rank in range(len(state["plans"]))]
            folder = result.with_name("ledgers")
            attempts.append(dict(enumerate(Ledger.copy_of(next(folder.rglob(n), folder / n)) for n in names)))
    return attempts


def _has_spent(out: Path) -> bool:
    return any([_tally(_of_releases(out)), _of_finished_runs(out), abandoned_attempts(out)])


def _of_releases(out: Path) -> list[Ledger]:
    """One ledger for each release. Its cache holds a copy, which still counts if the release was moved away."""
    markers = (MANIFEST, f"*/{MANIFEST}", "private/*/evolution/run.json")
    folders = {file.parent for marker in markers for file in out.glob(marker)}
    folders |= {file.with_name("evolution") for file in out.glob(f"private/*/{SYNTHESIS}")}
    ledgers = [Ledger.copy_of(folder / "ledger.jsonl") for folder in sorted(folders)]
    return list({ledger.identity: ledger for ledger in sorted(ledgers, key=lambda one: len(one.entries))}.values())


def _tally(ledgers: Iterable[Ledger]) -> Counter[Event]:
    return Counter(event for ledger in ledgers for _, event in ledger.entries)


def _stored(file: Path, field: str) -> Any:
    try:
        content = json.loads(file.read_bytes())
        version, value = content.get("format", FORMAT), content[field]
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(f"{file} is damaged ({error}). Restore it, or choose another --out.") from error
    if version > FORMAT:
        raise UsageError(f"{file} has format {version}. Upgrade lightning-wgt to resume this comparison.")
    return value
