"""What the commands choose on a machine with one GPU. Only torch's count of them is made up here."""

import lightning as L
import pytest
import torch
from lightning.pytorch.accelerators import cuda

from lightning_wgt import UsageError
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import preparation
from lightning_wgt.comparison.arms import Training
from lightning_wgt.comparison.fitting import trainer_for
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.shared_gpus import backend_for

GPU = torch.device("cuda", 0)


@pytest.fixture
def _one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(cuda.CUDAAccelerator, "is_available", staticmethod(lambda: True))


@pytest.mark.usefixtures("_one_gpu")
def test_every_arm_of_a_comparison_gets_the_one_gpu(tmp_path):
    runs = preparation._plan(Settings(tmp_path, [1.0], devices=3))
    assert {run.ranks for run in runs} == {1, 3}
    for run in runs:
        strategy = trainer_for(run, Training("auto" if run.ranks == 1 else "wgt", [], None), tmp_path, []).strategy
        assert ([strategy.root_device] if run.ranks == 1 else strategy.parallel_devices) == [GPU] * run.ranks
    assert (backend_for(1), backend_for(3)) == ("nccl", "gloo")
    assert {run.accelerator for run in preparation._plan(Settings(tmp_path, [1.0], accelerator="cpu"))} == {"cpu"}


@pytest.mark.usefixtures("_one_gpu")
@pytest.mark.parametrize("config", ["wgt", "pe_wgt", "dpsgd_wgt"])
def test_the_ranks_of_a_ready_config_share_it(config, monkeypatch):
    seen = []
    monkeypatch.setattr(L.Trainer, "fit", lambda trainer, model, datamodule=None: seen.append(trainer.strategy))
    assert main(["fit", "--config", config]) == 0
    assert (seen[0].parallel_devices, seen[0].process_group_backend) == ([GPU] * 2, "gloo")


def test_asking_for_a_gpu_where_there_is_none_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UsageError, match="needs a GPU"):
        preparation._plan(Settings(tmp_path, [1.0], accelerator="cuda"))
