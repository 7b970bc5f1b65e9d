"""`compare` with a user's own module, data module and Trainer arguments."""

import csv
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import own_modules as own
import pytest
import torch
from browser import in_a_browser
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging
from safetensors.torch import load_file
from support import bars, first_always, without_the_check_of_opacus
from torch.utils.data import ConcatDataset, DataLoader, WeightedRandomSampler

import lightning_wgt as lw
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import training
from lightning_wgt.models import Classifier

QUICK = {"epsilon": 8, "out": "out", "attack_seconds": 0.05, "fid_features": "none"}
EXAMPLE = Path(__file__).parents[2] / "examples/own_module.py"


@pytest.fixture(autouse=True)
def _short_attacked_runs(monkeypatch):
    monkeypatch.setattr(training, "_ATTACKED_STEP", 2)
    without_the_check_of_opacus(monkeypatch.setattr)


def predicted(folder, source):
    assert main(["predict", "--model", str(folder), "--data", str(source), "--out", "predictions.csv"]) == 0
    _, *rows = csv.reader(Path("predictions.csv").read_text().splitlines())
    Path("predictions.csv").unlink()
    return np.array([list(map(float, row[2:])) for row in rows])


def by_arm(results):
    return {run["arm"]: run for run in results["runs"]}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_resnet_with_batch_norm_metrics_and_a_cycle():
    data, arms = own.Folders(own.scans()), ["nonprivate", "pe_wgt", "dpsgd", "opacus"]
    trainer = {"max_epochs": 4, "callbacks": [EarlyStopping("val_loss", patience=9)], "gradient_clip_val": 5}
    results = lw.compare(own.ResNet, data, trainer=trainer, arms=arms, images=200, **QUICK)
    assert results == json.loads(Path("out/results.json").read_text())
    assert (results["setup"]["model"], results["data"]["classes"]) == ("ResNet", ["class0", "class1"])
    for arm, run in by_arm(results).items():
        assert run["balanced_accuracy"] > 0.85, arm
        assert (run["recipe"]["batch_size"], run["recipe"]["epochs"]) == (32, 4)
        assert all(run["leakage"][attack] for attack in ("membership", "inversion", "inversion_as_trained"))
        changes = " ".join(run["changes"])
        assert ("EarlyStopping is left out" in changes) == ("BatchNorm" in changes) == (arm in ("dpsgd", "opacus"))
        assert ("OneCycleLR" in changes) >= (arm == "nonprivate")
    assert "val_loss" in next(Path("out/private/pe_wgt-eps8.0-repeat0").rglob("metrics.csv")).read_text()
    with in_a_browser(Path("out/report.html"), 1200, "screen") as page:
        assert "EarlyStopping is left out" in page.inner_text("#changes")

    data.setup("test")
    images = next(iter(DataLoader(data.test_set, 60)))[0]
    for folder in Path("out/models").iterdir():
        (module := own.ResNet()).load_state_dict(weights := load_file(folder / "weights.safetensors"))
        assert not weights["train_accuracy.tp"].any()
        wanted = module.eval()(images).softmax(dim=1).detach()
        np.testing.assert_allclose(predicted(folder, "scans/test"), wanted, atol=0.03)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_hugging_face_vit_with_peft():
    results = lw.compare(
        own.ViTWithLoRA, own.Processed(own.scans()), trainer={"max_epochs": 6}, arms="pe_wgt,dpsgd", devices=1,
        images=200, **QUICK,
    )  # fmt: skip
    for arm, run in by_arm(results).items():
        assert run["balanced_accuracy"] > 0.75, arm
        assert all(run["leakage"][attack] for attack in ("membership", "inversion"))
        chances = predicted(next(Path("out/models").glob(f"{arm}-*")), "scans/test")
        assert np.mean(chances.argmax(axis=1) == np.repeat([0, 1], 30)) == pytest.approx(run["accuracy"], abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("arms", first_always(["pe_wgt", "dpsgd"], ["nonprivate", "wgt", "dpsgd_wgt"]))
def test_the_example_runs_as_a_script_without_a_guard(arms):
    """Its classes then live in `__main__`, as those of a notebook do."""
    quicker = {
        'if __name__ == "__main__":': "if True:",
        "epsilon=8,": f"epsilon=8, arms={arms},",
        '"resnet10t"': '"test_resnet"',
        "size: int = 32": "size: int = 16",
        'trainer={"max_epochs": 8}': 'trainer={"max_epochs": 4}, attack_seconds=0.05, fid_features="none", images=300',
    }
    text = EXAMPLE.read_text()
    for printed, used in quicker.items():
        assert printed in text
        text = text.replace(printed, used)
    Path("example.py").write_text(text)
    done = subprocess.run([sys.executable, "example.py", own.scans(), "out"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    scores = dict(line.split(": ") for line in done.stdout.splitlines())
    assert list(scores) == arms
    assert int(scores[arms[0]][:-1]) > (80 if "nonprivate" in arms else 50), scores
    assert len(list(Path("out/models").glob("*/model.onnx"))) == len(set(arms) - {"nonprivate", "wgt"})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_classifier_as_the_user_s_module_gives_the_figures_of_the_built_in_path():
    options = QUICK | {"arms": ["nonprivate"], "devices": 1, "recipes": {"nonprivate": {"epochs": 1}}}
    (ours,) = lw.compare("cnn", bars((100, 100)), **options)["runs"]
    (theirs,) = lw.compare(lambda: Classifier(lr=3e-3), bars((100, 100)), **options | {"out": "other"})["runs"]
    assert (theirs["confusion"], theirs["recipe"]["steps"]) == (ours["confusion"], ours["recipe"]["steps"])
    first, second = (load_file(f"{out}/private/nonprivate-repeat0/weights.safetensors") for out in ("out", "other"))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.slow
def test_class_paths_with_their_arguments_a_resume_and_a_cohort(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(own.__file__, "mine.py")
    Path("run.yaml").write_text(
        "model: {class_path: mine.Linear, init_args: {lr: 2e-2, outputs: 3}}\n"
        "data: {class_path: mine.Loaders, init_args: {batch_size: 50}}\n"
        "trainer:\n  max_epochs: 2\n  callbacks: [{class_path: lightning.pytorch.callbacks.LearningRateMonitor}]\n"
        "recipes: {dpsgd: {lr: 0.05}}\n"
    )
    words = (
        "compare --config run.yaml --epsilon 8 --out out --arms dpsgd --attack-seconds 0.05 --datamodule.batch_size 40"
    )
    words += f" --cohort {(cohort := lw.Cohort.create('cohort', 9)).folder}"
    assert main(words.split()) == main([*words.split(), "--resume"]) == 0
    (run,) = json.loads(Path("out/results.json").read_text())["runs"]
    assert (run["recipe"]["batch_size"], run["recipe"]["epochs"], run["accuracy"] > 0.9) == (40, 2, True)
    assert cohort.spent == pytest.approx(8, rel=0.01)
    assert "The recipe sets lr to 0.05." in run["changes"]
    assert "0.05," in next(Path("out").rglob("metrics.csv")).read_text()
    assert "mine" not in Path("out/models/dpsgd-eps8.0-repeat0/model.json").read_text()
    assert main([*words.split(), "--resume", "--model.lr", "0.5"]) == 2
    assert "had another --model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model nowhere.Net", "Cannot import nowhere.Net"),
        ("--model own_modules.Linear --model.rate 1", "no argument 'rate'"),
        ("--model own_modules.Linear --model.lr fast", "do not fit"),
        ("--model own_modules.Loaders", "must make a lightning.LightningModule"),
        ("--datamodule own_modules.Linear", "must be a LightningDataModule"),
        ("--datamodule own_modules.Folders", "root"),
        ("--model cnn --model.lr 1", "Only a class path takes arguments"),
        ("--trainer.strategy ddp", "sets its Trainer's strategy itself"),
    ],
)
def test_a_mistake_in_a_class_path_gets_one_message(flags, words, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(f"compare --epsilon 1 --out out {flags}".split()) == 2
    assert words in capsys.readouterr().err


class Manual(own.Linear):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class FailingLate(own.Linear):
    def on_train_epoch_end(self):
        raise KeyError("at the end")


class Locked(own.Loaders):
    def setup(self, stage):
        self.lock = threading.Lock()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "options", "words"),
    [
        (Manual, own.Loaders(), {}, "dpsgd cannot run your code.*automatic optimisation"),
        (FailingLate, own.Loaders(), {}, "KeyError.'at the end'. at .*test_own_modules.py"),
        (own.Linear, own.Loaders(), {"trainer": {"callbacks": StochasticWeightAveraging(0.1)}}, "cannot run with Sto"),
        (own.Linear, own.Loaders(), {"trainer": {"callbacks": [DPSGD(1)]}}, "add DPSGD themselves"),
        (own.Linear, own.Loaders(), {"recipes": {"dpsgd": {"optimizer": "sgd"}}}, "Set it in the module"),
        (own.Linear, Locked(), {}, "cannot be sent"),
        (own.Linear, own.Loaders(ConcatDataset([own.tensors()] * 2)), {}, "more than once"),
        (own.Linear, own.Loaders(sampler=range(300)), {}, "cannot be listed"),
        (own.Linear, own.Loaders(own.tensors((50, 50, 50))), {}, "out of bounds"),
        (own.Linear(), own.Loaders(), {}, "lambda: Net()"),
        (own.Linear, own.Loaders(), {"epochs": 3}, "no setting called 'epochs'"),
    ],
)
def test_what_cannot_work_in_some_arm_is_refused_before_any_arm_spends(model, data, options, words):
    with pytest.raises(lw.UsageError, match=words):
        lw.compare(model, data, arms=["pe_wgt", "dpsgd"], devices=1, **QUICK, **options)
    assert not Path("out").exists()


class WithPatients(torch.utils.data.Dataset):
    def __init__(self, records, start):
        self.records, self.start = records, start

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        image, label = self.records[index]
        return {"scan": image, "diagnosis": label, "case": f"P{self.start + index // 3}"}


@pytest.mark.parametrize("naming", [{"patients": "case"}, {"groups": np.arange(300) // 3}])
def test_patients_are_named_by_a_field_or_a_list(naming):
    data = own.Loaders(WithPatients(own.tensors(), 0), WithPatients(own.tensors((30, 30), 1), 100))
    lines = lw.compare("cnn", data, arms=["dpsgd"], dry_run=True, **QUICK, **naming)["dry_run"]
    assert "for adding or removing one patient" in " ".join(lines)


@pytest.mark.slow
def test_a_weighted_sampler_becomes_balance_and_no_arm_trains_the_object_that_was_handed_out():
    shared, records = own.Linear(), own.tensors((270, 30))
    before = shared.layer.weight.clone()
    data = own.Loaders(records, sampler=WeightedRandomSampler([1] * 270 + [9] * 30, 300))
    (run,) = lw.compare(lambda: shared, data, arms=["dpsgd"], trainer={"max_steps": 20}, **QUICK)["runs"]
    assert (run["recipe"]["balance"], run["recipe"]["steps"], run["recall"]["1"] > 0.9) == (True, 20, True)
    assert torch.equal(before, shared.layer.weight)
