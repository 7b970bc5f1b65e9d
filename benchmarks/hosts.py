"""Several hosts on one Linux machine: network namespaces on a bridge, with optional delay and bandwidth limits.

Needs root and iproute2, and nftables for firewalls. Delay also needs ping, and vde-switch and vde-wirefilter,
which work without netem.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PORT = 29500


def available() -> bool:
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"):
        return False
    return subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False).returncode == 0


def address_of(host: int) -> str:
    return f"10.77.0.{host + 1}"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


def _end(process: subprocess.Popen[Any]) -> None:
    """SIGTERM first, so that torchrun ends its workers, which have sessions of their own."""
    if process.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(10)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@dataclass
class Network:
    names: list[str]
    stack: ExitStack

    def start(self, namespace: str, command: Sequence[str], **options: Any) -> subprocess.Popen[Any]:
        process = subprocess.Popen(["ip", "netns", "exec", namespace, *command], start_new_session=True, **options)
        self.stack.callback(_end, process)
        return process

    def torchrun(self, script: Sequence[str], folder: Path, *, restarts: int = 0, seconds: float = 600) -> list[str]:
        """Run `script` as one rank on each host, each in a folder of its own, and return what each printed."""
        processes, logs = [], []
        for host, name in enumerate(self.names):
            (folder / f"host{host}").mkdir(parents=True, exist_ok=True)
            logs.append(folder / f"host{host}.log")
            launcher = (
                f"-m torch.distributed.run --nnodes {len(self.names)} --nproc-per-node 1 --node-rank {host} "
                f"--master-addr {address_of(0)} --master-port {_PORT} --max-restarts {restarts}"
            )
            with logs[-1].open("w") as log:
                options = {"cwd": folder / f"host{host}", "stdout": log, "stderr": subprocess.STDOUT}
                environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
                processes.append(
                    self.start(name, [sys.executable, *launcher.split(), *script], env=environment, **options)
                )
        for process, log_file in zip(processes, logs, strict=True):
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            if process.poll() != 0:
                raise RuntimeError(f"A host failed or hung:\n{log_file.read_text()[-6000:]}")
        return [log_file.read_text() for log_file in logs]

    def admit_only(self, host: int, port: int | None) -> None:
        """A firewall that drops all that comes in unasked, except to `port`."""
        rules = [
            "table inet wall",
            "chain inet wall in { type filter hook input priority 0 ; policy drop ; }",
            "rule inet wall in ct state established accept",
            *([f"rule inet wall in tcp dport {port} accept"] if port else []),
        ]
        for rule in rules:
            _run(f"ip netns exec {self.names[host]} nft add {rule}")

    @contextmanager
    def cut(self, host: int, *, reset: bool = False) -> Iterator[None]:
        """The host's packets vanish. With `reset` it also tells its peers that their connections are gone."""
        nft = f"ip netns exec {self.names[host]} nft"
        _run(f"{nft} add table inet cut")
        _run(f"{nft} add chain inet cut in {{ type filter hook input priority -1 ; }}")
        _run(f"{nft} add rule inet cut in {'meta l4proto tcp reject with tcp reset' if reset else 'drop'}")
        try:
            yield
        finally:
            _run(f"{nft} delete table inet cut")

    def round_trip_ms(self) -> float:
        command = f"ip netns exec {self.names[0]} ping -q -c 5 -i 0.2 {address_of(1)}"
        return float(subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout.split("/")[-3])


@contextmanager
def hosts(count: int, *, delay_ms: float = 0, megabits: float = 0) -> Iterator[Network]:
    """`delay_ms` is one way between any two hosts. `megabits` limits what each host sends."""
    if delay_ms and not all(map(shutil.which, ("vde_switch", "wirefilter", "ping"))):
        raise SystemExit("A delay needs the packages vde-switch, vde-wirefilter and iputils-ping. Install them.")
    switch = f"wgt{secrets.token_hex(3)}"
    with ExitStack() as stack:
        network = Network([f"{switch}-{host}" for host in range(count)], stack)
        for name in (switch, *network.names):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add bridge up type bridge")
        for host, name in enumerate(network.names):
            _run(f"ip -n {switch} link add port{host} up type veth peer name eth0 netns {name}")
            _run(f"ip -n {name} address add {address_of(host)}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")
            _run(f"ip -n {name} link set lo up")
            if megabits:
                _run(f"tc -n {name} qdisc add dev eth0 root tbf rate {megabits}mbit burst 128kb latency 200ms")
            outward = _delayed(network, switch, host, delay_ms / 2) if delay_ms else f"port{host}"
            _run(f"ip -n {switch} link set {outward} master bridge")
        yield network


def _delayed(network: Network, switch: str, host: int, milliseconds: float) -> str:
    """Pass the host's link through a delaying wire, and return the wire's far end."""
    _run(f"ip -n {switch} link add side{host} up type bridge")
    for end in "ab":
        _run(f"ip -n {switch} tuntap add {end}{host} mode tap")
        _run(f"ip -n {switch} link set {end}{host} up txqueuelen 10000")
    for device in (f"port{host}", f"a{host}"):
        _run(f"ip -n {switch} link set {device} master side{host}")
    socket = Path(network.stack.enter_context(tempfile.TemporaryDirectory()), "hub")
    silent = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    network.start(switch, f"vde_switch --hub --tap a{host} --sock {socket}".split(), **silent)
    wire = (
        f"while [ ! -S {socket}/ctl ]; do sleep 0.1; done; exec wirefilter -v {socket}:tap://b{host} -d {milliseconds}"
    )
    network.start(switch, ["sh", "-c", wire], **silent)
    return f"b{host}"
