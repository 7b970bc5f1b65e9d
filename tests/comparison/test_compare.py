import hashlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from browser import VIEWS, in_a_browser
from safetensors.torch import load_file
from scipy import stats
from support import COMMAND, accuracy, bars, steps_in

from lightning_wgt import Cohort, Release, synthesize
from lightning_wgt.audit.inversion import ATTACKS
from lightning_wgt.audit.verdicts import COULD_NOT_TELL, LEAKS, NO_LEAK_FOUND
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import out_folder
from lightning_wgt.comparison.recipes import DEFAULT_ARMS
from lightning_wgt.comparison.report import findings
from lightning_wgt.comparison.results import Row
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.cohort import entries_of
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.spending import rounded_up

CLASSES = ["<script>alert(1)</script>", "=1+1"]
pytestmark = pytest.mark.xdist_group("one comparison")


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """The five default arms on a machine that can get no pretrained model."""
    folder = tmp_path_factory.mktemp("compare")
    arrays = {}
    for split, images in (("train", bars((300, 300))), ("test", bars((200, 200), seed=2))):
        arrays |= {f"{split}_images": images._pixels, f"{split}_labels": np.array(CLASSES)[images.labels]}
    np.savez(folder / "scans.npz", **arrays)
    recipes = json.dumps({name: {"epochs": 4, "batch_size": 48} for name in DEFAULT_ARMS})
    flags = [
        "compare",
        "--data",
        f"{folder}/scans.npz",
        "--epsilon",
        "6",
        "--devices",
        "2",
        "--accelerator",
        "cpu",
        "--out",
        f"{folder}/out",
    ]
    flags += [
        "--recipes",
        recipes,
        "--attack-seconds",
        "0.5",
        "--cohort",
        str(Cohort.create(folder / "cohort", 14).folder),
    ]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "TORCH_HOME": str(folder / "torch")}
    done = subprocess.run([COMMAND, *flags], env=offline, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder / "out", done, flags


def results_in(out):
    return json.loads((out / "results.json").read_text())


@pytest.mark.slow
def test_results_follow_the_contract(comparison):
    out, done, _ = comparison
    results = results_in(out)
    assert (results["format"], [run["arm"] for run in results["runs"]]) == (1, DEFAULT_ARMS)
    for run in results["runs"]:
        private = run["arm"] not in ("nonprivate", "wgt")
        assert (run["repeat"], run["epsilon"], run["delta"], run["fid"]) == (
            (0, 6, 1e-5, None) if private else (0, None, None, None)
        )
        assert run["accuracy"] > 0.9
        assert run["seconds"] > 0
        assert run["leakage"]["membership"]["outsiders_like_members"]
        assert 0.25 < run["leakage"]["membership"]["auc"] < 0.75
        assert 0.25 < run["leakage"]["membership"]["likelihood_ratio"]["auc"] < 0.75
        assert (run["leakage"]["release"] is not None) == (run["arm"] == "pe_wgt")
        assert all(0 < run["leakage"]["inversion"][attack]["psnr"] <= 100 for attack in ("dlg", "scale_free"))
        assert len(run["leakage"]["other_sites"]) == (run["arm"] in ("wgt", "dpsgd_wgt"))
        assert f"\n{run['arm']} " in done.stdout
        assert ("ε = 6" in (run["statement"] or "")) == private
    assert (results["data"]["unit"], results["abandoned_attempts"]) == ("image", 0)
    assert 6 * 3**0.5 < results["total_epsilon"] < 18
    assert Release.load(out / "release").classes == CLASSES


@pytest.mark.slow
def test_it_says_what_it_left_out_and_prints_no_other_warning(comparison):
    _, done, _ = comparison
    assert "FID is left out" in done.stdout
    assert "Warning" not in done.stderr


@pytest.mark.parametrize(("right", "patients"), [(32, 32), (7, 15), (9700, 10000)])
def test_the_interval_of_an_accuracy_counts_patients_and_stays_within_bounds(right, patients):
    wanted, row = (
        stats.binomtest(right, patients).proportion_ci(method="wilson"),
        Row([{"accuracy": right / patients}], patients),
    )
    assert row.estimate("accuracy").interval == pytest.approx(wanted, abs=1e-4)
    assert Row([*row.runs, {"accuracy": 0.0}, {"accuracy": 1.0}], patients).estimate("accuracy").interval == [0, 1]


def saved_model(file):
    model = Classifier()
    model.load_state_dict(load_file(file))
    return model.eval()


@pytest.mark.slow
def test_each_arm_s_weights_are_kept(comparison):
    files = list(comparison[0].glob("private/*/weights.safetensors"))
    assert len(files) == 5
    for file in files:
        assert accuracy(saved_model(file), bars(seed=1)) > 0.9


@pytest.mark.slow
def test_each_arm_s_model_runs_without_this_package(comparison):
    images = bars((4, 3), seed=1).take(range(7))
    np.save("images.npy", images.numpy())
    script = (
        "import sys; sys.modules.update(lightning_wgt=None, lightning=None); import numpy, torch\n"
        "for path in sys.argv[1:]:\n"
        "    print(torch.export.load(path).module()(torch.tensor(numpy.load('images.npy'))).tolist())"
    )
    files = list(comparison[0].glob("private/*/model.pt2"))
    printed = subprocess.check_output([sys.executable, "-c", script, *files], text=True)
    assert len(files) == 5
    for file, logits in zip(files, printed.splitlines(), strict=True):
        expected = saved_model(file.with_name("weights.safetensors"))(images)
        np.testing.assert_allclose(json.loads(logits), expected.detach(), atol=1e-4)
    assert b"site-packages" not in files[0].read_bytes()


@pytest.mark.slow
def test_a_second_call_is_refused_and_a_resume_spends_nothing(comparison, capsys):
    out, _, flags = comparison
    ledgers, before = {file: file.read_bytes() for file in out.rglob("*.jsonl")}, results_in(out)
    assert main(flags) == 2
    assert main(["synthesize", *flags[1:5], "--out", str(out)]) == 2
    assert main([*flags, "--resume", "--fid-features", "none", "--model", "lenet"]) == 2
    assert "had another --model" in capsys.readouterr().err
    copy = shutil.copytree(out, out.with_name("copy"))
    assert main([*flags, "--resume", "--fid-features", "none", "--out", str(copy), "--arms", "wgt,pe_wgt"]) == 0
    assert (results_in(copy)["runs"], results_in(copy)["total_epsilon"]) == (
        before["runs"][1:3],
        before["total_epsilon"],
    )
    assert [file.read_bytes() for file in sorted(copy.rglob("*.jsonl"))] == [ledgers[file] for file in sorted(ledgers)]


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_delivers_its_files_keeps_its_model(comparison, monkeypatch):
    out, _, flags = comparison
    copy = shutil.copytree(out, out.with_name("killed"))
    (run,) = copy.glob("private/dpsgd_wgt-*")
    (run / "outbox").mkdir()
    for name in ("model.pt2", "result.json", "weights.safetensors"):
        (run / name).rename(run / "outbox" / name)
    resume = [*flags, "--resume", "--fid-features", "none", "--out", str(copy)]
    with monkeypatch.context() as patch:
        patch.setattr(out_folder, "sync_folder", Mock(side_effect=KeyboardInterrupt))
        assert main(resume) == 130
    assert ((run / "result.json").exists(), (run / "model.pt2").exists()) == (True, False)
    assert main(resume) == 0
    assert (run / "model.pt2").read_bytes() == (out / run.relative_to(copy) / "model.pt2").read_bytes()
    assert results_in(copy)["total_epsilon"] == results_in(out)["total_epsilon"]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["dpsgd_wgt-*/ledgers/*/*.rank1.jsonl", "pe_wgt-*/evolution/ledger.jsonl"])
def test_a_lost_ledger_does_not_lower_the_total_epsilon(comparison, tmp_path, capsys, pattern):
    out, _, flags = comparison
    copy = shutil.copytree(out, tmp_path / "copy")
    (ledger,) = copy.glob(f"private/{pattern}")
    ledger.unlink()
    assert main([*flags, "--resume", "--fid-features", "none", "--out", str(copy)]) == 2
    assert "what was spent is unknown" in capsys.readouterr().err


@pytest.mark.slow
def test_the_total_epsilon_counts_a_release_without_its_cache_and_outlives_the_private_arms(comparison, tmp_path):
    out, _, flags = comparison
    copy = shutil.copytree(out, tmp_path / "copy")
    shutil.rmtree(next(copy.glob("private/pe_wgt-*")))
    assert main([*flags, "--resume", "--out", str(copy), "--arms", "wgt"]) == 0
    assert results_in(copy)["total_epsilon"] == results_in(out)["total_epsilon"]
    assert not list(copy.glob("release/*.lock"))


@pytest.mark.slow
def test_a_model_whose_release_and_cache_are_gone_is_not_paired_with_a_new_release(comparison, tmp_path, capsys):
    out, _, flags = comparison
    copy = shutil.copytree(out, tmp_path / "copy")
    for folder in (copy / "release", *copy.glob("private/*/evolution")):
        shutil.rmtree(folder)
    assert main([*flags, "--resume", "--fid-features", "none", "--out", str(copy)]) == 2
    assert "what was spent is unknown" in capsys.readouterr().err
    assert not (copy / "release").exists()


@pytest.mark.slow
def test_the_total_epsilon_counts_a_release_of_any_name(comparison, tmp_path):
    copy = shutil.copytree(comparison[0], tmp_path / "copy")
    synthesize(bars(), 6.0, votes="counts", rounds=1, images=8).save(copy / "mine")
    assert out_folder.epsilon_spent_in(copy, 1e-5) > results_in(copy)["total_epsilon"] + 1


@pytest.mark.slow
def test_the_cohort_pays_once_for_each_private_arm_and_a_dry_run_foresees_it(comparison, capsys):
    out, done, flags = comparison
    cohort, fresh = Cohort(flags[-1]), Cohort.create("fresh", 14)
    assert results_in(out)["total_epsilon"] - 0.01 <= cohort.spent < 1.01 * results_in(out)["total_epsilon"]
    assert f"cohort has spent ε = {rounded_up(cohort.spent)} of" in done.stdout
    assert main([*flags, "--cohort", "fresh", "--out", "new", "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert float(re.search(r"from ε = 0 to ([\d.]+),", printed)[1]) == pytest.approx(cohort.spent, rel=0.02)
    ledgers = [steps_in(Ledger.copy_of(file)) for file in out.glob("private/*/ledgers/*/*.jsonl")]
    foreseen = re.findall(r"multiplier ([\d.]+) on (\d+) steps", printed)
    real = [(steps[0].noise_multiplier, len(steps)) for steps in ledgers]
    assert len(real) == 3
    np.testing.assert_allclose(sorted(real), sorted(np.array(foreseen, float).tolist()), rtol=0.2)
    assert (fresh.spent, Path("new").exists(), len(entries_of(cohort))) == (0, False, 3)


@pytest.mark.slow
@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_a_comparison_that_would_pass_the_cap_spends_nothing_at_all(comparison, capsys, dry_run):
    cohort = Cohort.create("small", 10)
    assert main([*comparison[2], "--cohort", "small", "--out", "new", *dry_run]) == 2
    assert "past its cap of 10" in capsys.readouterr().err
    assert (cohort.spent, Path("new").exists()) == (0, False)


@pytest.mark.slow
def test_a_resume_needs_the_same_cohort(comparison, capsys):
    Cohort.create("other", 14)
    for flags in (comparison[2][:-2], [*comparison[2], "--cohort", "other"]):
        assert main([*flags, "--resume"]) == 2
        assert "had another --cohort" in capsys.readouterr().err


def only(comparison, *arms):
    """The results of these arms, as if no inversion had rebuilt anything."""
    results = results_in(comparison[0])
    results["runs"] = [run for run in results["runs"] if run["arm"] in arms]
    for run, setting, attack in itertools.product(results["runs"], ("inversion", "inversion_as_trained"), ATTACKS):
        for site in (run["leakage"], *run["leakage"]["other_sites"]):
            site[setting][attack].update(psnr=0, worst_psnr=0)
    return results


@pytest.mark.slow
def test_a_failed_inversion_reassures_only_if_it_works_on_another_arm(comparison):
    results = only(comparison, "nonprivate", "dpsgd")
    assert [own.inversion for _, own in findings.of_each_arm(results)] == [COULD_NOT_TELL] * 2
    results["runs"][0]["leakage"]["inversion_as_trained"]["scale_free"]["worst_psnr"] = 50
    assert [own.inversion for _, own in findings.of_each_arm(results)] == [LEAKS, NO_LEAK_FOUND]
    assert "really used, private images were rebuilt from nonprivate." in " ".join(findings.in_words(results))
    results["runs"][1]["leakage"]["inversion"] = None
    assert findings.of_each_arm(results)[1][1].inversion == COULD_NOT_TELL
    assert "Inversion, for dpsgd at ε = 6: an inversion did not run" in " ".join(findings.doubts(results))


@pytest.mark.slow
def test_an_inversion_of_noise_is_attempted_and_has_not_succeeded(comparison):
    (found,) = [
        run["leakage"]["inversion_as_trained"] for run in results_in(comparison[0])["runs"] if run["arm"] == "dpsgd"
    ]
    assert found["reconstructed"] > 10
    assert [found[attack]["rebuilt"] for attack in ATTACKS] == [0, 0, 0]


@pytest.mark.slow
def test_a_release_with_copies_is_cleared_nowhere(comparison, tmp_path, capsys):
    out, _, flags = comparison
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns("models"))
    (file,) = copy.glob("private/pe_wgt-*/result.json")
    result = json.loads(file.read_text())
    result["leakage"]["release"].update(copied=True, exact_copies=1)
    file.write_text(json.dumps(result | {"balanced_accuracy": 1.0}))
    assert main([*flags, "--resume", "--fid-features", "none", "--out", str(copy)]) == 0
    printed = capsys.readouterr().out
    assert ("\nUse dpsgd" in printed, f"Publish {copy / 'release'}? No: near copies" in printed) == (True, True)
    assert "No: near copies" in (copy / "summary.html").read_text()
    assert sorted(folder.name.partition("-")[0] for folder in copy.glob("models/*")) == ["dpsgd", "dpsgd_wgt"]


@pytest.mark.slow
def test_a_leak_at_the_second_site_alone_reaches_the_verdict(comparison):
    results = only(comparison, "dpsgd_wgt")
    (second,) = results["runs"][0]["leakage"]["other_sites"]
    assert second["membership"]["roc"] != results["runs"][0]["leakage"]["membership"]["roc"]
    assert LEAKS not in findings.of_each_arm(results)[0][1]
    second["inversion"]["dlg"]["psnr"], second["membership"]["p_value"] = 40, 1e-6
    assert findings.of_each_arm(results)[0][1] == (LEAKS, LEAKS, None)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "media"), VIEWS)
def test_the_report_in_a_browser(comparison, width, media):
    with in_a_browser(comparison[0] / "report.html", width, media) as page:
        text = page.inner_text("body")
        assert page.locator("#results tbody th").all_inner_texts() == DEFAULT_ARMS
        assert page.locator("#sites tbody td:first-of-type").all_inner_texts() == ["0", "1"] * 2
        assert page.evaluate(
            "document.images.length > 15 && [...document.images].every(image => image.naturalWidth > 0)"
        )
        assert media == "screen" or page.pdf(format="A4").startswith(b"%PDF")
        blocks = page.locator("body > :not(h1, h2, h3)").evaluate_all(
            "all => all.map(one => [one.innerText, [...one.querySelectorAll('dfn')].map(term => term.innerText)])"
        )
    assert re.match(
        r"Which model should I use, and what does privacy cost me\?\s+Use \w+ at ε = 6 .*Privacy costs", text, re.S
    )
    for term in (
        "ε",
        "δ",
        "DP-SGD",
        "WGT",
        "AUROC",
        "AUC",
        "FID",
        "KID",
        "LiRA",
        "DLG",
        "PSNR",
        "dB",
        "SSIM",
        "Recall",
    ):
        assert term in next((defined for words, defined in blocks if term in words), [term]), term
    for words in (CLASSES[0], "Do not publish", "WGT alone is no privacy guarantee", "FID is left out", "Near copies"):
        assert words in text
    assert all(words in text for words in ("Likelihood ratio", "Null control", "The release. Yes"))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "media"), VIEWS)
def test_the_summary_in_a_browser(comparison, width, media):
    out, _, flags = comparison
    with in_a_browser(out / "summary.html", width, media) as page:
        text = page.inner_text("body")
        assert page.locator("#classes tbody th").all_inner_texts() == CLASSES
        assert page.locator("#outputs tbody th").all_inner_texts() == [
            "1. release", *(f"{n}. {arm}-eps6.0-repeat0" for n, arm in enumerate(("pe_wgt", "dpsgd", "dpsgd_wgt"), 1))
        ]  # fmt: skip
        assert page.inner_text("#cohort") == f"ε = {rounded_up(Cohort(flags[-1]).spent)}"
        assert page.locator("#bounds tbody tr").first.locator("td").all_inner_texts()[:2] == ["6", "998 of 1,000"]
        assert page.locator("#bounds tbody th").all_inner_texts()[:3] == [
            "Any one item",
            "Any two items",
            "All 3 items",
        ]
        assert {*page.locator("#verdicts td").all_inner_texts()} <= {LEAKS, NO_LEAK_FOUND, COULD_NOT_TELL, "–"}
        for paper in ("A4", "Letter") if media == "print" else ():
            assert len(re.findall(rb"/Type /Page\b", page.pdf(format=paper))) in (1, 2)
    files = [out / "results.json", *out.glob("release/*.safetensors"), *out.glob("models/*/*.safetensors")]
    files += out.glob("models/*/model.[po]*")
    assert sorted(re.findall("[0-9a-f]{64}", text)) == sorted(hashlib.sha256(f.read_bytes()).hexdigest() for f in files)
    assert all(words in text for words in ("each image", "Signature", version("lightning-wgt"), "found †"))
    source = (out / "summary.html").read_text()
    assert not any(words in source for words in ("<img", "data:", out.parent.name, "scans.npz"))
