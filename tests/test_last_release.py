"""What was written against the last release keeps working. That release wrote the files in `formats/version1-cli`."""

import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lightning_wgt as lw
from lightning_wgt.cli.main import main
from lightning_wgt.models import Classifier

STORED = Path(__file__).with_name("formats") / "version1-cli"
SURFACE = json.loads((STORED / "surface.json").read_text())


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
def test_a_public_name_keeps_its_signature_its_members_and_the_module_that_saved_files_name(path):
    (package, _, name), earlier = path.rpartition("."), SURFACE["names"][path]
    thing = getattr(importlib.import_module(package), name)
    assert getattr(importlib.import_module(earlier["module"]), name) is thing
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


def test_a_config_that_lightningcli_saved_runs_again():
    shutil.copy(STORED.with_name("version1") / "scans.npz", ".")
    fit = f"from lightning_wgt.cli.main import main; exit(main(['fit', '--config', {str(STORED / 'config.yaml')!r}]))"
    done = subprocess.run([sys.executable, "-c", fit], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    (checkpoint,) = Path("logs").rglob("*.ckpt")
    assert torch.load(checkpoint)["global_step"] == 2


def test_hyper_parameters_that_name_classes_of_this_package():
    assert Classifier.load_from_checkpoint(STORED / "fitted.ckpt")(torch.zeros(1, 1, 8, 8)).shape == (1, 2)
    saved = torch.load(STORED / "objects.ckpt", weights_only=False)["hyper_parameters"]
    assert (saved.pop("decay"), type(saved.pop("generator"))) == (lw.PowerDecay(0.2), lw.Warp)
    assert list(saved.values()) == [lw.WGTStrategy, lw.PEDataModule, lw.ImageDataModule, lw.Release, lw.synthesize]


@pytest.mark.parametrize(
    "imports",
    [
        "import lightning_wgt; assert 'torch' not in sys.modules; import lightning",
        "import lightning, lightning_wgt",
        "import lightning_wgt.integration.wgt.strategy",
    ],
)
def test_the_strategy_is_registered_in_any_order_of_imports(imports):
    check = "from lightning.pytorch.strategies import StrategyRegistry as known; assert 'wgt' in known"
    subprocess.run([sys.executable, "-c", f"import sys; {imports}; {check}"], check=True, timeout=300)
