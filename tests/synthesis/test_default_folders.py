"""A run without `cache_dir`: an accident spends no second budget."""

import os
from pathlib import Path

import pytest
from support import bars

from lightning_wgt import PEDataModule, Pool, synthesize
from lightning_wgt.synthesis.counts import CountEngine
from lightning_wgt.synthesis.release.release import ledger_of

QUICK = {"rounds": 2, "population": 2, "images": 4}


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_votes_in_a_user_s_own_embedding_are_not_kept_for_another_of_its_name(monkeypatch):
    monkeypatch.setattr(CountEngine, "draw", interrupt)
    with pytest.raises(KeyboardInterrupt):
        synthesize(bars(), 1, votes="counts", embedder=lambda images: images.flatten(1), **QUICK)
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).rglob("ledger.jsonl"))


def test_an_interrupted_call_goes_on_and_a_finished_one_leaves_nothing(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(CountEngine, "draw", interrupt)
        synthesize(bars(), 1, votes="counts", **QUICK)
    (ledger,) = (cache := Path(os.environ["XDG_CACHE_HOME"])).rglob("ledger.jsonl")
    header = ledger.read_text().partition("\n")[0]
    assert (ledger.parent.stat().st_mode & 0o077, len(ledger.read_text().splitlines())) == (0, 4)
    others, resumed, new = (synthesize(bars(seed=seed), 1, votes="counts", **QUICK) for seed in (1, 0, 0))
    assert [ledger_of(release).startswith(header) for release in (others, resumed, new)] == [False, True, False]
    assert not list(cache.rglob("*.json*"))


def test_a_data_module_finds_its_release_from_another_working_directory(monkeypatch, tmp_path):
    def made_in(folder, epsilon=1, seed=1):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        return ledger_of(
            PEDataModule(bars(), epsilon, votes="counts", generator=Pool(bars(seed=seed)), method=QUICK).release
        )

    first = made_in("first")
    assert made_in("second") == first
    assert first not in (made_in("another budget", epsilon=2), made_in("another pool", seed=2))
    (tmp_path / "first").rename(tmp_path / "gone")
    assert made_in("third") != first
