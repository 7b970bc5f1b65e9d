import json
import subprocess
import sys
from pathlib import Path

import hosts
import pytest
from support import free_port

pytestmark = pytest.mark.slow
SCRIPT = str(Path(__file__).with_name("site_script.py"))


def the_one_result(folder, ranks):
    first, *others = (json.loads(file.read_text()) for file in folder.rglob("result*.json"))
    assert others == [first] * (ranks - 1)
    return first


@pytest.mark.skipif(not hosts.available(), reason="needs root and iproute2 for network namespaces")
@pytest.mark.exhaustive
def test_four_hosts_with_different_data_learn_one_model(tmp_path):
    with hosts.hosts(4) as network:
        network.torchrun([SCRIPT, "-1"], tmp_path, seconds=300)
    result = the_one_result(tmp_path, 4)
    assert (result["first"], result["last"]) == (0, 80)
    assert result["accuracy"] > 0.95


@pytest.mark.exhaustive
def test_torchrun_restarts_a_killed_run_and_it_finishes(tmp_path):
    launcher = (
        "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port "
        f"{free_port()}"
    )
    done = subprocess.run(
        [sys.executable, *launcher.split(), SCRIPT, "1"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    result = the_one_result(tmp_path, 2)
    assert (result["first"], result["last"]) == (30, 48)
