"""The report and the summary of a comparison with patients, subgroups, long class names, two ε and repeats."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import VIEWS, in_a_browser
from PIL import Image
from support import bars, by_dp_accounting

from lightning_wgt.cli.main import main
from lightning_wgt.privacy.ledger import Ledger

CLASSES = ["Adenocarcinoma, invasive and mucinous, of the left lower lobe " * 2 + "(G3)", "W" * 70]
STUDY = 'Lungs "2026" </style><script>alert(1)</script> \\'
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pages")]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """Scans from the old scanner are noise alone, so that no score is perfect."""
    folder, images, lines = tmp_path_factory.mktemp("pages"), bars((400, 400)), ["path;label;patient;scanner"]
    for number, (image, label) in enumerate(images):
        is_old = number // 2 % 4 == 0
        pixels = np.random.default_rng(number).random((12, 12)) / 4 if is_old else image[0].numpy()
        Image.fromarray((255 * pixels).astype("u1")).save(folder / f"{number}.png")
        lines.append(f"{number}.png;{CLASSES[label]};{number // 2};{'old' if is_old else 'new'}")
    (folder / "scans.csv").write_text("\n".join(lines))
    recipes = json.dumps({arm: {"epochs": 3, "batch_size": 48} for arm in ("nonprivate", "dpsgd")})
    flags = ["compare", "--data", str(folder / "scans.csv"), "--epsilon", "2", "8", "--repeats", "2", "--devices", "1"]
    flags += ["--arms", "nonprivate,dpsgd", "--recipes", recipes, "--attack-seconds", "0.02", "--study", STUDY]
    assert main([*flags, "--pixel-cache", "off", "--out", str(folder / "out")]) == 0
    return folder / "out", flags


def changed(compared, change):
    """The same comparison, as if its runs had found something else."""
    out = Path(shutil.copytree(compared[0], "out"))
    for file in out.glob("private/*/result.json"):
        change(file.parent.name, result := json.loads(file.read_text()))
        file.write_text(json.dumps(result))
    assert main([*compared[1], "--resume", "--out", "out"]) == 0
    return out


@pytest.mark.parametrize(("width", "media"), VIEWS)
def test_the_report_s_first_screen_answers_its_question(compared, width, media):
    results = json.loads((compared[0] / "results.json").read_text())
    with in_a_browser(compared[0] / "report.html", width, media) as page:
        box, text = page.locator("#answer").bounding_box(), page.inner_text("#answer")
        assert box["y"] + box["height"] < 667
        assert re.match(r"Use dpsgd at ε = \d .*balanced accuracy\s+\d+\.\d%\s+95% interval.*Privacy costs", text, re.S)
        assert page.locator("#subgroups tbody th").all_inner_texts() == ["scanner: new", "scanner: old"]
        assert not re.search("WGT|FID|[Ss]ynthetic|release", page.inner_text("body")), "only what ran is explained"
        assert page.locator("#doubts li").count() >= 1
        if width < 400:
            page.locator("#results").evaluate("table => table.parentElement.scrollLeft = 9999")
            assert page.locator("#results tbody th").first.bounding_box()["x"] >= 0
    by_scanner = results["runs"][0]["by"]["scanner"]
    assert by_scanner["old"]["balanced_accuracy"] < 0.75 < 0.95 < by_scanner["new"]["balanced_accuracy"]
    assert (
        2 * results["data"]["test_patients"]
        == results["data"]["test_images"]
        == sum(own["images"] for own in by_scanner.values())
    )


@pytest.mark.parametrize(("width", "media"), VIEWS)
def test_the_summary_says_what_may_go_together_and_what_is_signed(compared, width, media):
    with in_a_browser(compared[0] / "summary.html", width, media) as page:
        sets = {
            row.locator("th").inner_text(): row.locator("td").all_inner_texts()
            for row in page.locator("#bounds tbody tr").all()
        }
        assert f"at most {math.ceil(1000 * (math.exp(2) / 100 + 1e-5))} of every 1,000" in page.inner_text("#worked")
        assert "no useful limit" in page.inner_text("#in-short")
        assert STUDY in page.inner_text("h1")
        assert STUDY in page.inner_text("#statement")
        assert page.locator("#statement").bounding_box()["y"] < page.locator(".signature").bounding_box()["y"]
        header = page.evaluate("[...document.styleSheets[1].cssRules].find(rule => rule.type == 6).cssText")
        assert all(words in header for words in ("Lungs", "alert(1)", "counter(page)"))
    ledgers = list(map(Ledger.copy_of, compared[0].glob("private/dpsgd-eps2*/ledgers/*/*.jsonl")))
    events = [event for ledger in ledgers for _, event in ledger.entries]
    together = by_dp_accounting({event: events.count(event) for event in set(events)})
    assert together <= float(sets["Both items of ε = 2"][0]) < 1.05 * together
    assert (sets["Any one item of ε = 2"][2], sets["Any one item of ε = 8"][2]) == ("strong", "no useful limit")


def test_no_and_check_first_are_the_same_on_both_pages_and_in_the_terminal(compared, capsys):
    def change(name, result):
        if "eps2" in name:
            result.update(balanced_accuracy=0.5, balanced_accuracy_interval=[0.44, 0.56])
        elif "eps8" in name:
            result["leakage"]["membership"].update(p_value=1e-9, null_control=None, likelihood_ratio=None)

    out = changed(compared, change)
    printed = capsys.readouterr().out
    for width, media in VIEWS:
        with in_a_browser(out / "summary.html", width, media) as page:
            words = page.locator("#outputs td:last-child").all_inner_texts()
            assert page.inner_text("#in-short").startswith("Nothing may leave the building until it has been checked")
            assert "ε = 2" not in page.inner_text("#bounds")
    with in_a_browser(out / "report.html", *VIEWS[0]) as page:
        assert page.locator("#guarantees td:last-child").all_inner_texts() == ["No: it has no guarantee", *words[::2]]
    assert [own.partition(":")[0] for own in words] == ["No", "No", "Check first", "Check first"]
    assert all(own in printed for own in words)


def test_a_picture_of_rebuilt_images_has_its_control_and_the_counts_add_up(compared):
    for folder in compared[0].glob("private/*-repeat0"):
        scores = json.loads((folder / "result.json").read_text())["leakage"]["inversion"]["scale_free"]
        assert Image.open(folder / "exposed-scale_free.png").size == (14 * min(scores["scored"], 8), 14 * 3)
        assert scores["rebuilt"] <= scores["scored"]
