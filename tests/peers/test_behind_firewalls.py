"""Three hosts in network namespaces. Two admit one port, and the third admits none."""

import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import hosts
import pytest

from lightning_wgt.peers.identity import create_identity
from lightning_wgt.peers.roster import Roster

SCRIPT, NAMES, PORT = Path(__file__).with_name("hospital_script.py"), "ABC", 7443
pytestmark = pytest.mark.skipif(
    not (hosts.available() and shutil.which("nft")), reason="needs root, iproute2 and nftables"
)


def until(holds, seconds=180):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, [file.read_text()[-2000:] for file in Path().glob("*.log")]
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_training_finishes_with_cut_links_and_a_killed_site_and_gives_the_same_weights():
    addresses = [f"{hosts.address_of(0)}:{PORT}", None, f"{hosts.address_of(2)}:{PORT}"]
    cards = [create_identity(Path(name, "identity"), name, own) for name, own in zip(NAMES, addresses, strict=True)]
    Roster(cards).save(Path("roster.json"))
    chance = random.Random(0)
    with hosts.hosts(3) as network:

        def start(host, *runs):
            with Path(f"{NAMES[host]}.log").open("a") as log:
                options = {"cwd": NAMES[host], "stdout": log, "stderr": subprocess.STDOUT}
                return network.start(network.names[host], [sys.executable, SCRIPT, NAMES[host], *runs], **options)

        for host, address in enumerate(addresses):
            network.admit_only(host, address and PORT)
        Path("slowly").touch()
        Path("hold at 100").touch()
        processes = [start(host, "cut", "undisturbed", "killed") for host in range(3)]
        until(Path("A/cut/step2").exists)
        for reset in (True, False, True, True):
            with network.cut(chance.randrange(3), reset=reset):
                time.sleep(chance.uniform(0.3, 1))
            time.sleep(chance.uniform(0.2, 0.6))
        # This one outlasts the pings, so both ends give their connections up without being told.
        Path("hold at 100").unlink()
        with network.cut(1):
            until(lambda: "waiting for B (the link dropped)" in Path("A.log").read_text())
        Path("slowly").unlink()
        until(Path("A/undisturbed/step100").exists)
        Path("hold at 35").touch()
        until(Path("A/killed/step35").exists)
        processes[0].kill()
        processes[0].wait()
        Path("hold at 35").unlink()
        processes[0] = start(0, "killed")
        until(lambda: all(process.poll() is not None for process in processes))
        assert [process.poll() for process in processes] == [0, 0, 0], Path("B.log").read_text()[-3000:]
    results = {Path(name, run, "result").read_text() for name in NAMES for run in ("cut", "undisturbed", "killed")}
    assert len(results) == 1
    assert float(results.pop().split()[1]) > 0.9
    assert "Site A was started again" in Path("B.log").read_text()
