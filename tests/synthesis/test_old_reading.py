"""Caches from before DICOM named the patients and repeated rows became one record. They are in `formats/reading1`."""

import shutil
from pathlib import Path

import pytest
import torch
from layouts import boxes, slices

from lightning_wgt import Cohort, Notice, Release, UsageError, synthesize

SOURCES = {"slices": lambda: slices([f"P{number // 2}" for number in range(12)]), "boxes": boxes}
SETTINGS = {"epsilon": 4, "votes": "counts", "rounds": 2, "images": 4, "cache_dir": "work"}
OPTION = "LIGHTNING_WGT_OLD_READING"


@pytest.fixture(params=SOURCES)
def source(request):
    shutil.copytree(Path(__file__).parents[1] / "formats/reading1" / request.param, "work")
    return SOURCES[request.param]()


def test_a_finished_release_is_given_and_nothing_is_spent(source):
    ledger = Path("work/ledger.jsonl").read_bytes()
    with pytest.warns(Notice, match="earlier version read them" + ".*ε does not hold" * (source == "boxes.csv")):
        release = synthesize(source, **SETTINGS)
    assert torch.equal(release.take(range(4)), Release.load("work/release").take(range(4)))
    assert Path("work/ledger.jsonl").read_bytes() == ledger
    with pytest.raises(UsageError, match=f"{OPTION}=1"):
        synthesize(source, **SETTINGS, cohort=Cohort.create("cohort", 8))


def test_other_files_do_not_get_it(source):
    with pytest.raises(UsageError, match="other images"):
        synthesize(source, **SETTINGS, intensity_range=(0, 200))


def test_an_unfinished_run_goes_on_under_the_option_that_its_refusal_names(source, monkeypatch):
    shutil.rmtree("work/release")
    Path("work/ledger.jsonl.count").unlink()
    *kept, _ = lines = Path("work/ledger.jsonl").read_text().splitlines()
    Path("work/ledger.jsonl").write_text("\n".join([*kept, ""]))
    with pytest.raises(UsageError, match=f"{OPTION}=1"):
        synthesize(source, **SETTINGS)
    monkeypatch.setenv(OPTION, "1")
    assert "one patient" not in synthesize(source, **SETTINGS).statement
    after = Path("work/ledger.jsonl").read_text().splitlines()
    assert (after[:-1], len(after)) == (kept, len(lines))


def test_the_option_starts_no_run_in_which_a_file_counts_twice(monkeypatch):
    monkeypatch.setenv(OPTION, "1")
    with pytest.raises(UsageError, match="12 repeated entries"):
        synthesize(boxes(), **SETTINGS)
