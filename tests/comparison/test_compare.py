import itertools
import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from safetensors.torch import load_file
from scipy import stats
from support import COMMAND, accuracy, bars

from lightning_wgt import Release, synthesize
from lightning_wgt.audit.inversion import ATTACKS
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import out_folder
from lightning_wgt.comparison.arms import ARMS, DEFAULT_ARMS
from lightning_wgt.comparison.report.verdict import verdict
from lightning_wgt.comparison.results import Row
from lightning_wgt.models import Classifier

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
    flags += ["--recipes", recipes, "--attack-seconds", "2"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "TORCH_HOME": str(folder / "torch")}
    done = subprocess.run([COMMAND, *flags], env=offline, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder / "out", done, flags


def results_in(out):
    return json.loads((out / "results.json").read_text())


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
        assert 0.3 < run["leakage"]["membership"]["auc"] < 0.7
        assert 0.3 < run["leakage"]["membership"]["likelihood_ratio"]["auc"] < 0.7
        assert (run["leakage"]["release"] is not None) == (run["arm"] == "pe_wgt")
        assert all(0 < run["leakage"]["inversion"][attack]["psnr"] <= 100 for attack in ("dlg", "scale_free"))
        assert len(run["leakage"]["other_sites"]) == (run["arm"] in ("wgt", "dpsgd_wgt"))
        assert f"\n{run['arm']} " in done.stdout
        assert ("ε = 6" in (run["statement"] or "")) == private
    assert (results["data"]["unit"], results["abandoned_attempts"]) == ("image", 0)
    assert 6 * 3**0.5 < results["total_epsilon"] < 18
    assert Release.load(out / "release").classes == CLASSES


def test_it_says_what_it_left_out_and_prints_no_other_warning(comparison):
    _, done, _ = comparison
    assert "FID is left out" in done.stdout
    assert "Warning" not in done.stderr


@pytest.mark.parametrize(("right", "images"), [(100, 100), (90, 100), (9700, 10000)])
def test_the_margin_of_accuracy_is_near_that_of_the_exact_interval(right, images):
    low, high = stats.binomtest(right, images).proportion_ci()
    assert 0.9 * (high - low) / 2 < Row([{"accuracy": right / images}], images).margin < right / images - low


def saved_model(file):
    model = Classifier()
    model.load_state_dict(load_file(file))
    return model.eval()


def test_each_arm_s_weights_are_kept(comparison):
    files = list(comparison[0].glob("private/*/weights.safetensors"))
    assert len(files) == 5
    for file in files:
        assert accuracy(saved_model(file), bars(seed=1)) > 0.9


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


@pytest.mark.parametrize("pattern", ["dpsgd_wgt-*/ledgers/*/*.rank1.jsonl", "pe_wgt-*/evolution/ledger.jsonl"])
def test_a_lost_ledger_does_not_lower_the_total_epsilon(comparison, tmp_path, capsys, pattern):
    out, _, flags = comparison
    copy = shutil.copytree(out, tmp_path / "copy")
    (ledger,) = copy.glob(f"private/{pattern}")
    ledger.unlink()
    assert main([*flags, "--resume", "--fid-features", "none", "--out", str(copy)]) == 2
    assert "what was spent is unknown" in capsys.readouterr().err


def test_the_total_epsilon_counts_a_release_without_its_cache_and_outlives_the_private_arms(comparison, tmp_path):
    out, _, flags = comparison
    copy = shutil.copytree(out, tmp_path / "copy")
    shutil.rmtree(next(copy.glob("private/pe_wgt-*")))
    assert main([*flags, "--resume", "--out", str(copy), "--arms", "wgt"]) == 0
    assert results_in(copy)["total_epsilon"] == results_in(out)["total_epsilon"]
    assert not list(copy.glob("release/*.lock"))


def test_a_model_whose_release_and_cache_are_gone_is_not_paired_with_a_new_release(comparison, tmp_path, capsys):
    out, _, flags = comparison
    copy = shutil.copytree(out, tmp_path / "copy")
    for folder in (copy / "release", *copy.glob("private/*/evolution")):
        shutil.rmtree(folder)
    assert main([*flags, "--resume", "--fid-features", "none", "--out", str(copy)]) == 2
    assert "what was spent is unknown" in capsys.readouterr().err
    assert not (copy / "release").exists()


def test_the_total_epsilon_counts_a_release_of_any_name(comparison, tmp_path):
    copy = shutil.copytree(comparison[0], tmp_path / "copy")
    synthesize(bars(), 6.0, votes="counts", rounds=1, images=8).save(copy / "mine")
    assert out_folder.total_epsilon(copy, 1e-5) > results_in(copy)["total_epsilon"] + 1


def test_the_verdict_follows_the_results(comparison):
    results = results_in(comparison[0])
    results["runs"] = [run for run in results["runs"] if run["arm"] == "dpsgd"]
    leakage = results["runs"][0]["leakage"]
    leakage["membership"] = {"auc": 0.5, "auc_interval": [0.45, 0.55], "tpr_at_fpr": {}}
    for setting, attack in itertools.product(("inversion", "inversion_as_trained"), ATTACKS):
        leakage[setting][attack].update(psnr=0, worst_psnr=0)
    assert not any(words in " ".join(verdict(results)) for words in ("rebuilt", "chance for", "copies", "missed"))
    unattacked = results | {"runs": [results["runs"][0] | {"leakage": leakage | {"inversion": None}}]}
    assert "a leak may have been missed" in " ".join(verdict(unattacked))
    leakage["membership"]["tpr_at_fpr"] = {"0.001": {"value": 0.021, "interval": [0.017, 0.026]}}
    leakage["inversion_as_trained"]["scale_free"]["worst_psnr"] = 50
    assert all(words in " ".join(verdict(results)) for words in ("chance for", "really used, private images"))
    leakage["membership"]["tpr_at_fpr"] = {}
    leakage["inversion"]["dlg"]["psnr"], leakage["release"] = 40, {"copied": True}
    leakage["membership"]["likelihood_ratio"] = {"auc": 0.65, "auc_interval": [0.6, 0.7], "tpr_at_fpr": {}}
    assert "near copies of private images" in " ".join(verdict(results))
    assert "rebuilt from the messages of dpsgd at ε = 6" in " ".join(verdict(results))
    assert "better than chance for dpsgd" in " ".join(verdict(results))


def test_a_leak_at_the_second_site_alone_reaches_the_verdict(comparison):
    results = results_in(comparison[0])
    results["runs"] = [run for run in results["runs"] if run["arm"] == "dpsgd_wgt"]
    (second,) = results["runs"][0]["leakage"]["other_sites"]
    assert second["membership"]["roc"] != results["runs"][0]["leakage"]["membership"]["roc"]
    second["inversion"]["dlg"]["psnr"] = 40
    second["membership"] = {"auc": 0.75, "auc_interval": [0.7, 0.8], "tpr_at_fpr": {}}
    assert all(words in " ".join(verdict(results)) for words in ("rebuilt from the messages", "better than chance for"))


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="needs chromium on PATH")
@pytest.mark.parametrize(("width", "media"), [(1200, "screen"), (375, "screen"), (680, "print")])
def test_the_report_in_a_browser(comparison, width, media):
    requests, dialogs = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        page.goto((comparison[0] / "report.html").as_uri())
        page.emulate_media(media=media)
        text = page.inner_text("body")
        assert page.locator("#results tbody th").all_inner_texts() == DEFAULT_ARMS
        assert page.locator("#sites tbody td:first-of-type").all_inner_texts() == ["0", "1"] * 2
        assert page.locator("script").count() == 0
        assert page.evaluate(
            "document.images.length > 15 && [...document.images].every(image => image.naturalWidth > 0)"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert media == "screen" or page.pdf(format="A4").startswith(b"%PDF")
    assert (dialogs, [url for url in requests if not url.startswith(("file:", "data:"))]) == ([], [])
    for words in (
        CLASSES[0],
        "Do not publish",
        "WGT alone is no privacy guarantee",
        "FID is left out",
        "Likelihood ratio",
        "Near copies",
        ARMS["pe_wgt"].may_publish,
    ):
        assert words in text
