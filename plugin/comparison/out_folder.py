"""A comparison's output folder: its lock, its stored settings, the files of each run, and their total ε."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_wgt.comparison.runs import RESULT, UNFINISHED
from lightning_wgt.comparison.settings import DEFAULTS, Settings
from lightning_wgt.errors import UsageError
from lightning_wgt.files import make_folder, sole_writer, sync_folder, write_file, write_folder
from lightning_wgt.privacy.cohort import Cohort, id_of
from lightning_wgt.privacy.events import Event
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.spending import Spending, rounded_up, total_epsilon
from lightning_wgt.synthesis.release.release import MANIFEST

FORMAT = 2
"""A comparison keeps the format in which it began, which says by what rules its images were read."""
SYNTHESIS = "synthesis.json"
RESULTS, REPORT, SUMMARY = "results.json", "report.html", "summary.html"
SETTINGS, _OUTBOX = "private/comparison.json", "outbox"
MODELS = "models"
Ledgers = dict[int, Ledger]
"""The ledger of each rank of one try at training a private model."""


def was_cut_short(settings: Settings) -> bool:
    """Whether this very command has begun in the folder and not ended. It then goes on without `--resume`."""
    if not (file := settings.out / SETTINGS).exists() or (settings.out / SUMMARY).exists():
        return False
    return _stored(file, "runs", absent=_runs_of(settings)) == _runs_of(settings)


def is_old(out: Path) -> bool:
    return (out / SETTINGS).exists() and _stored(out / SETTINGS, "format") == 1


def _runs_of(settings: Settings) -> list[Any]:
    return [settings.arms, settings.epsilon, settings.repeats]


def require_usable(out: Path, *, resume: bool) -> None:
    for name in ("private", MODELS, RESULTS, REPORT, SUMMARY):
        if (path := out / name).exists() and path.is_dir() == ("." in name):
            raise UsageError(f"{path} is in the way of the comparison's own {name}. Move it, or choose another --out.")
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
    cohort = settings.cohort and id_of(Cohort(settings.cohort))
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
    make_folder(file.parent, private=True)
    file.parent.chmod(0o700)  # An earlier release left it open to all users.
    with sole_writer(out, file.with_suffix(".lock")):
        require_usable(out, resume=settings.resume)
        fixed = fixed_settings(settings, data_digests)
        if (out / MODELS).exists():
            make_folder(out / MODELS)
        _has_spent(out)  # This reads every ledger, so a damaged one is refused before more is spent.
        write_file(
            file,
            json.dumps(
                {"format": 1 if is_old(out) else FORMAT, "settings": fixed, "runs": _runs_of(settings)}
            ).encode(),
        )
        for outbox in out.glob(f"private/*/{_OUTBOX}"):
            _move_out_of(outbox)
        try:
            yield
        except UsageError:
            if not any(out.glob(f"private/*/{RESULT}")) and not _has_spent(out):
                file.unlink()  # There is nothing to resume, so a corrected command may follow.
                for folder in out.glob(f"private/*/{UNFINISHED}"):
                    shutil.rmtree(folder)
            raise


def earlier_settings(out: Path) -> dict[str, Any]:
    """The stored settings, or none in a new folder. One that did not exist yet has the value that then held."""
    if not (out / SETTINGS).exists():
        return {}
    stored = DEFAULTS.fixed_on_resume() | {"outsiders": 0.0, "cohort": None} | _stored(out / SETTINGS, "settings")
    # The first release stored the size as it was typed, which may be a single side.
    return stored | {"size": stored["size"] and stored["size"] * (2 if len(stored["size"]) == 1 else 1)}


def deliver(run_folder: Path, files: Mapping[str, bytes]) -> None:
    """Add a finished run's files. They are staged in an outbox, so after a crash a resume finds all of them or none."""
    make_folder(run_folder, private=True)
    write_folder(run_folder / _OUTBOX, files)
    _move_out_of(run_folder / _OUTBOX)


def _move_out_of(outbox: Path) -> None:
    """The result goes first, so that whatever follows it counts as a finished run's."""
    for file in sorted(outbox.iterdir(), key=lambda file: file.name != RESULT):
        file.replace(outbox.parent / file.name)
        sync_folder(outbox.parent)
    outbox.rmdir()


def epsilon_spent_in(out: Path, delta: float) -> float | None:
    """The ε of publishing every release and private model in the folder, also those of earlier calls.

    An attempt that was cut short counts with the steps that it took, as it may have left weights or messages behind.
    """
    attempts = [*({0: ledger} for ledger in _of_releases(out)), *_of_finished_runs(out), *abandoned_attempts(out)]
    return epsilon_together(attempts, delta) if attempts else None


def ledgers_behind(result: Path, release: Path | None) -> Ledgers:
    """Of a finished private run. A model that learnt from a release has spent nothing more."""
    return _named_in(result) if release is None else {0: Ledger.copy_of(release / "ledger.jsonl")}


def epsilon_together(attempts: Collection[Ledgers], delta: float) -> float:
    def total_at(site: int) -> float:
        own = [ledger for run in attempts for rank, ledger in run.items() if rank == site or len(run) == 1]
        return total_epsilon([Spending("", "", ledger.budget, (_tally([ledger]),)) for ledger in own], delta)

    # A record is at one site, and the same one in each run, so the total is that of the site where it is largest.
    sites = {rank for run in attempts for rank in run}
    return float(rounded_up(max(map(total_at, sites))))


def abandoned_attempts(out: Path) -> list[Ledgers]:
    """The attempts at a private model that took steps, but that no result names."""
    finished = {ledger.identity for attempt in _of_finished_runs(out) for ledger in attempt.values()}
    attempts: defaultdict[str, Ledgers] = defaultdict(dict)
    for path in out.glob("private/*/ledgers/**/*.rank*.jsonl"):
        run, _, rank = path.stem.rpartition(".rank")
        if (ledger := Ledger.copy_of(path)).identity not in finished:
            attempts[run][int(rank)] = ledger
    return [attempt for attempt in attempts.values() if _tally(attempt.values())]


def _of_finished_runs(out: Path) -> list[Ledgers]:
    return list(filter(None, map(_named_in, out.glob(f"private/*/{RESULT}"))))


def _named_in(result: Path) -> Ledgers:
    """The ledgers are looked up by their names, so that a deleted one is an error and not a lower ε."""
    if not (state := _stored(result, "dpsgd")):
        return {}
    names, folder = [f"{state['run']}.rank{n}.jsonl" for n in range(len(state["plans"]))], result.with_name("ledgers")
    return dict(enumerate(Ledger.copy_of(next(folder.rglob(name), folder / name)) for name in names))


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


def _stored(file: Path, field: str, absent: Any = None) -> Any:
    try:
        content = json.loads(file.read_bytes())
        version, value = content.get("format", FORMAT), content[field] if absent is None else content.get(field, absent)
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(f"{file} is damaged ({error}). Restore it, or choose another --out.") from error
    if version > FORMAT:
        raise UsageError(f"{file} has format {version}. Upgrade lightning-wgt to resume this comparison.")
    return value
