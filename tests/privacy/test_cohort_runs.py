"""Real releases and real training, charged to a cohort."""

import errno
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import lightning as L
import numpy as np
import pytest
from support import Net, bars, by_dp_accounting, loader, on_ranks, points, trainer, write_folders

from lightning_wgt import BudgetExceededError, Cohort, PEDataModule, Release, UsageError, synthesize
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.cli.main import main
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.cohort import entries_of
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.synthesis.private.job import Job

QUICK = {"rounds": 2, "population": 4, "images": 20}


@pytest.mark.slow
def test_the_total_of_releases_and_models_agrees_with_dp_accounting():
    cohort = Cohort.create("cohort", 8)
    synthesize(bars(), 1, images=20, cache_dir="a", cohort=cohort)
    assert len(PEDataModule(bars(), 0.3, votes="counts", method=QUICK, cache_dir="b", cohort="cohort").release) == 20
    for epsilon, batch_size in ((2, 8), (0.5, 2)):
        trainer(max_epochs=2, callbacks=[DPSGD(epsilon, cohort=cohort)]).fit(Net(), loader(batch_size=batch_size))
    files = [Path("a/ledger.jsonl"), Path("b/ledger.jsonl"), *Path("privacy_ledgers").glob("*.jsonl")]
    tallies = [Counter(event for _, event in Ledger.copy_of(file).entries) for file in files]
    assert len(tallies) == 4
    assert 1 < cohort.spent / by_dp_accounting(*tallies) < 1.02, "plans that follow from counts cost a little more"
    assert 2 < cohort.spent < 3


class Unreadable(list):
    def __getitem__(self, index):
        raise AssertionError("It was read.")


@pytest.mark.slow
def test_a_run_past_the_cap_reads_no_record_and_one_that_is_cached_is_free():
    cohort = Cohort.create("cohort", 1)
    for _ in range(2):
        synthesize(bars(), 1, cache_dir="cache", cohort=cohort, **QUICK)
    with pytest.raises(BudgetExceededError):
        synthesize(Unreadable(range(9)), 1, cohort=cohort)
    with pytest.raises(BudgetExceededError):
        PEDataModule("no such folder", 1, cohort=cohort).setup()
    model = Net()
    model.training_step = lambda batch, batch_idx: pytest.fail("It trained.")
    with pytest.raises(UsageError, match="past its cap"):
        trainer(max_epochs=1, callbacks=[DPSGD(1, cohort=cohort)]).fit(model, loader())
    assert len(entries_of(cohort)) == 1


@pytest.mark.slow
def test_a_release_that_was_made_without_the_cohort_counts_once_it_is_used_with_it():
    synthesize(bars(), 1, cache_dir="cache", **QUICK)
    synthesize(bars(), 1, cache_dir="cache", cohort=(cohort := Cohort.create("cohort", 1)), **QUICK)
    assert cohort.spent == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("answers", [0, 2])
def test_an_interrupted_release_counts_in_full_and_finishes_on_the_same_entry(monkeypatch, capsys, answers):
    def append_or_fail(ledger, *args):
        if len(ledger.entries) == answers:
            raise KeyboardInterrupt
        append(ledger, *args)

    append, cohort = Ledger._append, Cohort.create("cohort", 2)
    command = f"synthesize --data {write_folders('scans', bars())} --epsilon 2 --images 8 --out out --cohort cohort"
    assert main([*command.split(), "--dry-run"]) == 0
    assert "from ε = 0 to 2," in capsys.readouterr().out
    assert sorted(path.name for path in Path().iterdir()) == ["cohort", "scans"]
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "_append", append_or_fail)
        assert main(command.split()) == 130
    assert cohort.spent == pytest.approx(2)
    assert [main([*command.split(), *flags]) for flags in (["--dry-run"], [])] == [0, 0]
    assert (len(Release.load("out")), len(entries_of(cohort))) == (8, 1)


@pytest.mark.slow
def test_a_comparison_whose_disk_fills_at_the_first_answer_resumes_on_its_entry(monkeypatch):
    cohort = Cohort.create("cohort", 2)
    command = f"compare --data {write_folders('scans', bars())} --epsilon 2 --arms pe_wgt --devices 1 --out out"
    command = [*command.split(), "--cohort", "cohort", "--fid-features", "none", "--resume"]
    for owner, name in ((Ledger, "_append"), (Job, "candidates_for"), (Ledger, "_append")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, failing := Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
            assert (main(command), failing.called) == (2, True)
    assert (main([*command, "--dry-run"]), len(entries_of(cohort))) == (0, 1)


class Interrupt(L.Callback):
    def on_train_batch_end(self, trainer, *args):
        trainer.save_checkpoint("last.ckpt")
        if trainer.global_step == 3:
            raise RuntimeError("interrupted")


@pytest.mark.slow
def test_training_counts_in_full_from_its_first_step_and_resumes_on_the_same_entry():
    cohort, broken = Cohort.create("cohort", 1), Net()
    broken.training_step = lambda batch, batch_idx: 1 / 0
    with pytest.raises(UsageError, match="ZeroDivision"):
        trainer(max_steps=8, callbacks=[DPSGD(1, cohort=cohort)]).fit(broken, loader())
    assert cohort.spent == 0
    with pytest.raises(RuntimeError, match="interrupted"):
        trainer(max_steps=8, callbacks=[DPSGD(1, cohort=cohort), Interrupt()]).fit(Net(), loader())
    spent, private = cohort.spent, DPSGD(1, cohort=cohort)
    trainer(max_steps=8, callbacks=[private]).fit(Net(), loader(), ckpt_path="last.ckpt")
    assert cohort.spent == spent == private.spent


def on_two_ranks(rank, kind, folder):
    if kind == "release":
        data = PEDataModule(bars(seed=rank), 1, sites=True, cache_dir=folder / "cache", method=QUICK, cohort=folder)
        for _ in range(2):
            data._release = None
            trainer(devices=2, strategy="wgt", max_steps=1).fit(Classifier(), data)
        return
    shared, private = kind == "shared", DPSGD(1, ledger_dir=folder / "ledgers", cohort=folder)
    fitting = trainer(devices=2, strategy="wgt", max_steps=4, use_distributed_sampler=shared, callbacks=[private])
    fitting.fit(Net(), loader(points(64 if shared else 32 + 64 * rank)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["release", "shared", "uneven sites"])
def test_two_ranks_are_one_entry(tmp_path, kind):
    cohort = Cohort.create(tmp_path / "cohort", 1)
    on_ranks(2, on_two_ranks, kind, cohort.folder)
    (entry,) = entries_of(cohort)
    assert (0.99 < cohort.spent <= 1, len(set(entry.ledgers) - {None})) == (True, 2)


@pytest.mark.slow
def test_laplace_noise_patients_and_seeds():
    cohort, laplace = Cohort.create("cohort", 9), {"votes": "counts", "noise": "laplace", "images": 8}
    with pytest.raises(UsageError, match="set rounds="):
        synthesize(bars(), 1, cohort=cohort, **laplace)
    synthesize(bars(), 1, cohort=cohort, rounds=3, groups=np.arange(80) // 2, **laplace)
    assert 0.95 < cohort.spent <= 1
    with pytest.raises(UsageError, match="for each patient, and this run for each image"):
        trainer(max_epochs=1, callbacks=[DPSGD(1, cohort=cohort)]).fit(Net(), loader())
    with pytest.raises(UsageError, match="insecure_seed"):
        DPSGD(1, cohort=cohort, insecure_seed=0)
    with pytest.raises(UsageError, match="holds no cohort"):
        PEDataModule(bars(), 1, cohort="misspelt")
