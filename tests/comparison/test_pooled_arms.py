"""The arms with pooled noise, on real processes with throwaway identities."""

import json
from pathlib import Path

import pytest
from support import bars, write_folders

from lightning_wgt import Cohort, Release
from lightning_wgt.cli.main import main
from lightning_wgt.privacy.cohort import entries_of

FLAGS = "compare --data scans --epsilon 4 --arms dpsgd_pooled,pe_pooled --out out --fid-features none --images 300"


@pytest.mark.slow
def test_both_arms_learn_say_whom_they_trust_and_spend_what_a_dry_run_said(capsys):
    write_folders("scans", bars((200, 200)))
    cohort = Cohort.create("cohort", 10)
    recipes = json.dumps({arm: {"epochs": 5} for arm in ("dpsgd_pooled", "pe_pooled")})
    words = [*FLAGS.split(), "--devices=3", "--attack-seconds=0.1", "--cohort=cohort", "--recipes", recipes]
    assert main([*words, "--dry-run"]) == 0
    foreseen = float(capsys.readouterr().out.split("The total would be ε = ")[1].split()[0])
    assert main(words) == 0
    results = json.loads(Path("out/results.json").read_text())
    for run in results["runs"]:
        assert run["accuracy"] > 0.85
        assert "pooled among 3 sites" in run["statement"]
    assert len(results["runs"][0]["leakage"]["other_sites"]) == 2
    assert [results["total_epsilon"], cohort.spent] == pytest.approx([foreseen] * 2, abs=0.02)
    assert len(entries_of(cohort)) == 2
    assert "at most 1 of them" in Release.load("out/release-pooled").statement
    assert all("at most 1 of them" in card.read_text() for card in Path("out/models").glob("*/MODELCARD.md"))
    assert "no two sites work together" in Path("out/summary.html").read_text()
    assert not [file for file in Path("out").rglob("key.pem") if "private" not in file.parts]


def test_one_device_has_nobody_to_pool_with(capsys):
    assert main([*FLAGS.split(), "--devices=1"]) == 2
    assert "--devices 2" in capsys.readouterr().err
