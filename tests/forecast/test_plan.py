"""`plan`, and the forecast that other commands show."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import bars, write_folders

from lightning_wgt.cli.main import main
from lightning_wgt.comparison import stand_in
from lightning_wgt.forecast import advice, timing
from lightning_wgt.forecast.curves import Study, accuracy_lost
from lightning_wgt.forecast.of_images import study_of
from lightning_wgt.privacy.events import Budget

ONE = Budget(1, 1e-5)


@pytest.fixture
def plan(capsys, monkeypatch):
    """What it prints, or the refusal."""
    monkeypatch.setattr(timing, "minutes", lambda images, side: [images / 1000, side])

    def run(flags):
        status, said = main(["plan", *flags.split()]), capsys.readouterr()
        return said.err if status else json.loads(said.out) if "--json" in flags else said.out

    return run


@given(st.integers(20, 10**6), st.integers(2, 30), st.floats(0.1, 10), st.floats(0.05, 1), st.integers(1, 20))
def test_whatever_adds_signal_lowers_the_cost(patients, classes, epsilon, evenness, sites):
    budget = Budget(epsilon, 1e-5)
    low, high = accuracy_lost(Study(patients, classes, budget, evenness / classes, sites))
    assert 0 <= low < high <= 1 - 1 / classes + 0.001
    for easier in (
        Study(2 * patients, classes, budget, evenness / classes, sites),
        Study(patients, classes, Budget(2 * epsilon, 1e-5), evenness / classes, sites),
        Study(patients, classes, budget, None, sites),
        Study(patients, classes, budget, evenness / classes),
    ):
        assert all(np.less_equal(accuracy_lost(easier), [low, high]))


@given(st.integers(1000, 10**6), st.integers(2, 100), st.floats(0.1, 10))
def test_from_1000_patients_on_the_range_is_at_most_10_points_of_the_wider_one(patients, classes, epsilon):
    found = advice.forecast(Study(patients, classes, Budget(epsilon, 1e-5)), 1.0)
    (low, high), (lowest, highest) = found["accuracy_lost"], found["accuracy_lost_in_9_of_10"]
    assert lowest <= low < high <= min(highest, low + 0.1)


def test_what_is_needed_is_enough_and_half_of_it_is_not(plan):
    found = plan("--patients 1,000 --classes 4 --epsilon 1 --rarest 10% --max-loss 8 --json")
    for patients, epsilon in ((found["patients_needed"], 1), (1000, found["epsilon_needed"])):
        highs = [accuracy_lost(Study(own, 4, Budget(epsilon, 1e-5), 0.1))[1] for own in (patients, patients // 2)]
        assert highs[0] <= 0.08 < highs[1]
    assert (found["patients"], found["method"], found["near_chance"]) == (1000, "dpsgd", False)


def test_a_hopeless_study_and_several_sites(plan):
    assert "NEAR CHANCE, which is 25%" in plan("--patients 100 --classes 4 --epsilon 1")
    assert "CHANCE" not in plan("--patients 5000 --classes 2 --epsilon 1")
    found = plan("--patients 2000 --classes 4 --epsilon 1 --sites 8 --json")
    assert (found["method"], found["accuracy_lost_without_pooling"] > found["accuracy_lost"]) == ("dpsgd_pooled", True)
    assert Study(2000, 4, ONE, sites=8, pooled=False).mu == pytest.approx(Study(2000, 4, ONE).mu / math.sqrt(8))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--patients 0", "--patients must be"),
        ("--patients many", "invalid count"),
        ("--classes 1", "at least 2"),
        ("--epsilon -1", "epsilon"),
        ("--rarest 15", "0.05 or as 5%"),
        ("--rarest 0.7", "50% at most"),
        ("--sites 900", "can be 500 at most"),
        ("--max-loss 0", "--max-loss must be"),
        ("--like nowhere", "does not exist"),
    ],
)
def test_mistakes(plan, flags, words):
    assert words in plan(f"--patients 500 --classes 2 --epsilon 1 {flags}")


@pytest.mark.slow
def test_the_time_grows_with_the_images():
    few, many = timing.minutes(100, 32), timing.minutes(10**6, 32)
    assert 0 < few[0] < few[1] < many[0]


def test_a_patient_counts_once_however_many_images_they_have():
    study = study_of(bars((90, 10)), [*[0] * 81, *range(1, 20)], ONE)
    assert (study.patients, study.rarest) == (20, pytest.approx(0.5))


def test_inspect_and_a_dry_run_say_when_a_model_will_be_near_chance(capsys):
    write_folders("scans", bars((40, 40)))
    expected = list(advice.in_short(Study(80, 2, ONE), "image"))
    assert main(["inspect", "--data", "scans", "--epsilon", "1"]) == 0
    printed = capsys.readouterr().out
    assert all(line in printed for line in expected)
    assert "near chance" in printed.splitlines()[-1]
    for command in ("compare --arms dpsgd", "synthesize"):
        assert main([*command.split(), "--data", "scans", "--epsilon", "1", "--out", "out", "--dry-run"]) == 0
        assert "NEAR CHANCE" in capsys.readouterr().out


@pytest.mark.slow
def test_a_small_stand_in_gets_the_budget_that_makes_up_for_its_size(plan, monkeypatch):
    budgets, train = [], stand_in.balanced_accuracy
    monkeypatch.setattr(stand_in, "_RUNS", 1)
    monkeypatch.setattr(stand_in, "balanced_accuracy", lambda *own: budgets.append(own[2]) or train(*own))

    def pixels(images):
        return stand_in.Embedded(images.take(range(len(images))).flatten(1), torch.tensor(images.labels))

    monkeypatch.setattr(stand_in, "embedded", pixels)
    write_folders("public", bars((120, 120, 15)))
    found = plan("--patients 2000 --classes 2 --rarest 0.25 --epsilon 1 --like public --json")["rehearsal"]
    assert (sorted(found["classes"]), found["without_privacy"], found["with_privacy"]) == (["class0", "class1"], 1, [1])
    assert Study(found["images"], 2, budgets[1]).mu * found["images"] == pytest.approx(Study(2000, 2, ONE).mu * 2000)
    assert not list(Path().rglob("*.jsonl"))
