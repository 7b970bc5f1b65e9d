"""Programs that follow an earlier release's manual keep working, and the configs and checkpoints that it saved open."""

import importlib
import inspect
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import on_ranks, trainer

import lightning_wgt as lw
from lightning_wgt import callbacks, models
from lightning_wgt.cli.main import main
from lightning_wgt.models import Classifier

STORED = Path(__file__).with_name("formats") / "version1-cli"
SURFACE = json.loads((STORED / "surface.json").read_text())
PUBLIC = {name: getattr(package, name) for package in (lw, callbacks, models) for name in package.__all__}


def assert_still_takes(function, earlier):
    """Every call that was valid is valid, and means the same."""
    now = inspect.signature(function).parameters
    for position, (name, kind, default) in enumerate(earlier):
        assert now[name].kind.name == kind
        assert default in (None, repr(now[name].default))
        if kind == "POSITIONAL_OR_KEYWORD":
            assert list(now)[position] == name
    added = [now[name] for name in now.keys() - {name for name, _, _ in earlier}]
    assert all(new.default is not new.empty or new.kind is new.VAR_KEYWORD for new in added)


@pytest.mark.parametrize("path", SURFACE["names"])
def test_a_documented_call_is_still_valid(path):
    (package, _, name), earlier = path.rpartition("."), SURFACE["names"][path]
    thing = getattr(importlib.import_module(package), name)
    if "parameters" in earlier:
        assert_still_takes(thing, earlier["parameters"])
    for member, parameters in earlier.get("members", {}).items():
        assert hasattr(thing, member)
        if parameters is not None:
            assert_still_takes(getattr(thing, member), parameters)


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(re.findall(r"--[\w-]+", capsys.readouterr().out)) >= set(SURFACE["flags"][command])


def fit_from(rank, config):
    return main(["fit", "--config", str(config)])


@pytest.mark.slow
def test_a_config_that_lightningcli_saved_runs_again():
    shutil.copy(STORED.with_name("version1") / "scans.npz", ".")
    assert on_ranks(1, fit_from, STORED / "config.yaml") == [0]
    (checkpoint,) = Path("logs").rglob("*.ckpt")
    assert torch.load(checkpoint)["global_step"] == 2


def test_hyper_parameters_that_name_classes_of_this_package():
    assert Classifier.load_from_checkpoint(STORED / "fitted.ckpt")(torch.zeros(1, 1, 8, 8)).shape == (1, 2)
    saved = torch.load(STORED / "objects.ckpt", weights_only=False)["hyper_parameters"]
    assert (saved.pop("decay"), type(saved.pop("generator"))) == (lw.PowerDecay(0.2), lw.Warp)
    assert list(saved.values()) == [lw.WGTStrategy, lw.PEDataModule, lw.ImageDataModule, lw.Release, lw.synthesize]


@pytest.mark.slow
def test_a_checkpoint_that_holds_every_public_name_under_the_module_that_once_defined_it():
    shutil.copy(STORED.with_name("version1") / "scans.npz", ".")
    saved = torch.load(STORED.with_name("version2-cli") / "objects.ckpt", weights_only=False)["hyper_parameters"]
    assert saved["classes"].items() <= PUBLIC.items()
    assert len(saved["classes"]) == 27
    assert list(map(type, saved["generators"])) == [lw.Warp, lw.Glyphs, lw.Gaussian, lw.Pool]
    assert (saved["decay"], saved["head"](torch.ones(1, 2)).shape) == (lw.LateDecay(10), (1, 2))
    assert saved["data"].release.epsilon == 2


@pytest.mark.parametrize("name", ["cnn", "adapters"])
def test_a_classifier_in_a_checkpoint_gives_the_same_scores_and_trains_on(name):
    saved = torch.load(STORED.with_name("version2-cli") / "networks.ckpt", weights_only=False)["hyper_parameters"]
    assert list(map(type, saved["trainer"])) == [callbacks.DPSGD, callbacks.Leakage, callbacks.FID, lw.WGTStrategy]
    model, scores = saved[name]
    torch.testing.assert_close(model.eval()(saved["images"]), scores, atol=1e-4, rtol=1e-4)
    loader = torch.utils.data.DataLoader(list(zip(saved["images"], [0, 1], strict=True)), batch_size=2)
    trainer(max_steps=2).fit(model.train(), loader)
    assert not torch.allclose(model.eval()(saved["images"]), scores, atol=1e-4, rtol=1e-4)


@pytest.fixture
def with_images():
    """Hyper-parameters that were stored after their images had been read or drawn."""
    return torch.load(STORED.with_name("version2-cli") / "images.ckpt", weights_only=False)["hyper_parameters"]


@pytest.mark.parametrize(
    ("file", "name"),
    [("version1-cli/release.ckpt", "release")]
    + [("version2-cli/images.ckpt", name) for name in ("release", "patients", "findings")],
)
def test_images_in_a_checkpoint_keep_their_pixels_and_labels(file, name):
    saved = torch.load(STORED.parent / file, weights_only=False)["hyper_parameters"]
    images, (pixels, labels) = saved[name], saved["expected"][name]
    batch = torch.utils.data.default_collate([images[index] for index in range(len(images))])
    assert torch.equal(batch[0], pixels)
    assert torch.equal(batch[1], labels)
    assert images.multilabel is (name == "findings")


def test_images_in_a_checkpoint_keep_their_patients(with_images):
    assert "all images of one patient" in lw.synthesize(with_images["patients"], epsilon=2, rounds=1).statement


def test_a_data_module_in_a_checkpoint_trains_on_the_release_that_was_paid_for(with_images):
    data = with_images["data"]
    trainer(max_epochs=1).fit(Classifier(), data)
    assert torch.equal(data.release.take(range(len(data.release))), with_images["expected"]["release"][0])
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_stored_under_that_name(name):
    stored = pickle.dumps(PUBLIC[name], protocol=0).decode().split()
    assert stored[0] in ("clightning_wgt", "clightning_wgt.callbacks", "clightning_wgt.models")
    assert getattr(importlib.import_module(stored[0][1:]), stored[1]) is PUBLIC[name]


IN_EACH_ORDER = """
import logging, os, sys
import torchmetrics  # It is most of Lightning's import, and the forked processes below then share it.
for imports in sys.argv[1:]:
    if not os.fork():
        assert not {"lightning", "lightning_wgt"} & sys.modules.keys()
        exec(imports)
        from lightning.pytorch.strategies import StrategyRegistry
        print("wgt" in StrategyRegistry, logging.root.handlers, logging.root.level, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_the_strategy_is_registered_in_any_order_of_imports_and_logging_stays_as_it_was():
    orders = [
        "import lightning_wgt; assert 'lightning' not in sys.modules; import lightning",
        "import lightning, lightning_wgt",
        "from lightning_wgt.callbacks import DPSGD",
        "import lightning_wgt.wgt.strategy.strategy",
    ]
    printed = subprocess.check_output([sys.executable, "-c", IN_EACH_ORDER, *orders], text=True, timeout=300)
    assert printed.splitlines() == ["True [] 30"] * len(orders)
