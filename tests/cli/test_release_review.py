"""What `synthesize` writes beside a release: the search for copies, and the summary to sign."""

import hashlib
import json
from pathlib import Path

import pytest
from support import bars, write_folders

from lightning_wgt import Cohort
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import release_review
from lightning_wgt.synthesis.counts import CountEngine

COMMAND = "synthesize --data scans --epsilon 2 --votes counts --rounds 1 --images 8 --out out"


@pytest.mark.parametrize("has_test_split", [False, True])
@pytest.mark.parametrize("copies", [False, True])
def test_a_copy_is_found_and_the_summary_says_whether_to_publish(has_test_split, copies, monkeypatch, capsys):
    write_folders("scans/train", private := bars())
    if has_test_split:
        write_folders("scans/test", bars(seed=1))
    if copies:
        draw = CountEngine.draw
        monkeypatch.setattr(CountEngine, "draw", lambda *own: draw(*own)._replace(images=private.take(range(own[2]))))
    Cohort.create("cohort", 5)
    assert main([*COMMAND.split(), "--cohort", "cohort"]) == 0
    printed, folder = capsys.readouterr().out, Path("out.private-review")
    found, page = json.loads((folder / "results.json").read_text()), (folder / "summary.html").read_text()
    assert (found["release"]["exact_copies"] > 0, "held_out_images" in found["release"]) == (copies, has_test_split)
    assert ("Publish out? No" in printed, "May be published at ε = 2: out" in printed) == (copies, not copies)
    assert ("No: near copies of private images were found" in page) == copies
    assert (folder / "closest-pairs.png").exists() == copies
    for file in (Path("out/images.safetensors"), folder / "results.json"):
        assert hashlib.sha256(file.read_bytes()).hexdigest() in page
    assert all(words in page for words in ("Signature", "<strong>each image</strong>", "of a cap of 5"))
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


def test_an_interrupted_search_spends_no_second_budget(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    write_folders("scans", bars())
    with monkeypatch.context() as patch:
        patch.setattr(release_review, "audit_without_held_out", interrupt)
        assert main(COMMAND.split()) == 130
    paid = Path("out.private-work/release/ledger.jsonl").read_text()
    assert main(COMMAND.split()) == 0
    assert (Path("out/ledger.jsonl").read_text(), Path("out.private-review/summary.html").exists()) == (paid, True)
