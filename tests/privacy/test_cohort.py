"""A cohort's account: its total, its cap, and what a race, a kill or a full disk leave of it."""

import itertools
import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
from support import Failure, by_dp_accounting, on_ranks

from lightning_wgt import BudgetExceededError, Cohort, UsageError
from lightning_wgt.cli.main import main
from lightning_wgt.privacy.cohort import Reservation, entries_of
from lightning_wgt.privacy.events import Budget, GaussianEvent, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.spending import Spending, total_epsilon, whole_budget

STEP = GaussianEvent(4.0, 0.1)


def release(epsilon=1.0, unit="image"):
    return Spending("Synthetic images", unit, Budget(epsilon, 1e-5), (whole_budget(Budget(epsilon, 1e-5)),))


def training(*sites):
    return Spending("DP-SGD", "image", Budget(1.5, 1e-5), sites)


def charged(cohort, spending, run=None, site=0, path=None):
    ledger = Ledger(spending.budget, path)
    ledger.charge_to(Reservation(cohort, spending, run or ledger.identity, site))
    return ledger


def spend(cohort, spending, **options):
    charged(cohort, spending, **options).record("first", next(iter(spending.sites[options.get("site", 0)])))


@pytest.mark.slow
def test_ten_tries_at_epsilon_1_add_up_by_their_distributions_whatever_the_cap():
    cohort = Cohort.create("cohort", 1000)
    for _ in range(10):
        spend(cohort, release())
    assert Cohort("cohort").spent == pytest.approx(by_dp_accounting(*release().sites * 10), rel=1e-3)
    assert 3 < cohort.spent < 4


@pytest.mark.slow
def test_uneven_sites_count_as_the_worst_choice_of_one_site_in_each_run():
    sites = ({GaussianEvent(0.9, 0.01): 100}, {GaussianEvent(9.0, 0.3): 100})
    runs = [training(*sites), training(*sites), release()]
    worst = max(by_dp_accounting(*chosen) for chosen in itertools.product(*(run.sites for run in runs)))
    assert 0.999 * worst <= total_epsilon(runs, 1e-5) < 1.03 * worst


def test_the_cap_admits_a_run_of_its_own_size_and_says_what_is_left():
    spend(Cohort.create("whole", 1), release())
    assert Cohort("whole").remaining < 0.01
    cohort = Cohort.create("cohort", 2)
    spend(cohort, training({STEP: 100}))
    left, before = cohort.remaining, Path("cohort/cohort.json").read_bytes()
    assert left > 2 - cohort.spent
    with pytest.raises(BudgetExceededError, match=f"past its cap of 2 .* about ε = {left:g}"):
        charged(cohort, release(left + 0.01))
    assert Path("cohort/cohort.json").read_bytes() == before
    spend(cohort, release(left))
    assert 1.99 < cohort.spent <= 2


def test_images_and_patients_have_no_total():
    spend(cohort := Cohort.create("cohort", 9), release(unit="patient"))
    with pytest.raises(UsageError, match="for each patient, and this run for each image"):
        charged(cohort, release())


@pytest.mark.parametrize(
    "event", [GaussianEvent(3.9, 0.1), GaussianEvent(4.0, 0.2), GaussianEvent(99), LaplaceEvent(99)]
)
def test_a_ledger_takes_nothing_but_what_it_reserved(event):
    ledger = charged(Cohort.create("cohort", 9), training({STEP: 2}))
    with pytest.raises(BudgetExceededError):
        ledger.record("other", event)
    ledger.record("step", STEP)
    ledger.record("step", GaussianEvent(5.0, 0.1))
    with pytest.raises(BudgetExceededError):
        ledger.record("one too many", STEP)


def test_the_sites_of_a_run_and_its_resumes_share_an_entry_but_a_new_ledger_does_not():
    cohort, run = Cohort.create("cohort", 9), training({STEP: 9}, {STEP: 9})
    for site in (0, 1, 1, 0):
        spend(cohort, run, run="name", site=site, path=Path(f"{site}.jsonl"))
    assert len(entries_of(cohort)) == 1
    spend(cohort, run, run="name", site=1, path=Path("lost and begun anew.jsonl"))
    assert len(entries_of(cohort)) == 2


def race(rank, folder):
    ledger = charged(Cohort(folder), release())
    (folder / f"ready{rank}").touch()
    while len(list(folder.glob("ready*"))) < 4:
        os.sched_yield()
    ledger.record("first", GaussianEvent(50))
    return len(ledger.entries)


@pytest.mark.slow
def test_of_four_processes_that_all_saw_room_only_two_get_it(tmp_path):
    cohort = Cohort.create(tmp_path / "cohort", 1.6)
    results = on_ranks(4, race, cohort.folder, may_fail=True)
    assert sorted(one.kind if isinstance(one, Failure) else "ran" for one in results) == [
        "BudgetExceededError", "BudgetExceededError", "ran", "ran"
    ]  # fmt: skip
    assert cohort.spent == pytest.approx(by_dp_accounting(*release().sites * 2), rel=1e-3)


def fail_while_reserving(rank, folder, fault):
    ledger = charged(Cohort(folder), release(), path=folder / "ledger.jsonl")
    if fault == "kill":
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600 if fault == "full disk" else limits[0], limits[1]))
    try:
        ledger.record("first", GaussianEvent(50))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_reservation_that_is_not_written_releases_nothing_and_harms_nothing(tmp_path, fault):
    spend(cohort := Cohort.create(tmp_path / "cohort", 9), release())
    (result,) = on_ranks(1, fail_while_reserving, cohort.folder, fault, may_fail=True)
    assert result == "no result" if fault == "kill" else result.kind == "OSError"
    assert (cohort.spent, Ledger.copy_of(cohort.folder / "ledger.jsonl").entries) == (pytest.approx(1), [])
    spend(cohort, release(), path=cohort.folder / "ledger.jsonl")
    assert len(entries_of(cohort)) == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:-40], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: text.replace('"gaussian"', '"other"'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"format": 3}), "Upgrade"),
        (lambda text: json.dumps(json.loads(text) | {"entries": []}), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"epsilon": 90}), "damaged"),
        (lambda text: text.replace('"count": 1', '"count": -1'), "damaged"),
        (lambda text: re.sub(r'"sites": \[.*?\]\s*\]', '"sites": []', text, flags=re.DOTALL), "damaged"),
    ],
)
def test_a_damaged_account_is_neither_used_nor_opened_anew(change, words):
    spend(cohort := Cohort.create("cohort", 9), release())
    file = Path("cohort/cohort.json")
    file.write_text(change(file.read_text()))
    for use in (lambda: cohort.spent, lambda: Cohort.create("cohort", 9), lambda: charged(cohort, release())):
        with pytest.raises(UsageError, match=words):
            use()


def test_an_older_version_of_the_account_is_noticed():
    spend(cohort := Cohort.create("cohort", 9), release(), path=Path("first.jsonl"))
    backup = Path("cohort/cohort.json").read_bytes()
    spend(cohort, release(), path=Path("second.jsonl"))
    Path("cohort/cohort.json").write_bytes(backup)
    with pytest.raises(UsageError, match="latest version"):
        Cohort("cohort")


@pytest.mark.parametrize("is_open_already", [False, True])
def test_of_two_copies_of_a_ledger_only_one_goes_on(is_open_already):
    cohort, run = Cohort.create("cohort", 9), training({STEP: 9})

    def opened(folder):
        return charged(cohort, run, run="name", path=Path(folder, "ledger.jsonl"))

    opened("first").record("step", STEP)
    shutil.copytree("first", "copy")
    Path("first").rename("moved")
    copy = opened("copy") if is_open_already else None
    opened("moved").record("step", STEP)
    with pytest.raises(UsageError, match="a copy or a backup"):
        (copy or opened("copy")).record("step", STEP)
    assert (len(entries_of(cohort)), len(Ledger.copy_of(Path("copy/ledger.jsonl")).entries)) == (1, 1)


def test_an_entry_for_the_counts_of_sites_grows_into_that_of_their_plan():
    cohort, count = Cohort.create("cohort", 9), GaussianEvent(40, sets_plan=True)
    for run, event in ((training({count: 1}, {count: 1}), count), (training(*[{count: 1, STEP: 9}] * 2), STEP)):
        for site in (0, 1):
            charged(cohort, run, run="name", site=site, path=Path(f"{site}.jsonl")).record("event", event)
        assert [entry.spending for entry in entries_of(cohort)] == [run]
    assert cohort.spent > by_dp_accounting({count: 1, STEP: 9})


def test_the_command_opens_and_lists_an_account_and_never_changes_its_cap(capsys):
    assert main(["budget", "--cohort", "cohort"]) == 2
    assert "--epsilon E" in capsys.readouterr().err
    assert main(["budget", "--cohort", "cohort", "--epsilon", "3"]) == 0
    for _ in range(2):
        spend(Cohort("cohort"), release(), path=Path(f"run{_}/ledger.jsonl"))
    assert main(["budget", "--cohort", "cohort", "--epsilon", "30"]) == 2
    assert "cannot change" in capsys.readouterr().err
    assert main(["budget", "--cohort", "cohort", "--epsilon", "3"]) == 0
    *_, second, unit, total, _ = capsys.readouterr().out.splitlines()
    assert second.split()[2:] == ["Synthetic", "images", "1", "1.47", str(Path("run1").absolute())]
    assert ("one image" in unit, "1.47 of its cap of 3" in total) == (True, True)
