"""The experiment of Xie, Liu and Chai: sensors on a directed graph estimate one vector by regularised least squares.

The mixing weights change at random at every step, and each sensor has a step size of its own.
"""

import argparse
import time
from pathlib import Path

import networkx as nx
import torch
from matplotlib.figure import Figure

from lightning_wgt import PowerDecay, Simulator

SENSORS, UNKNOWNS, READINGS, REGULARISATION = 6, 4, 3, 0.05
DECAYS = {"plain tracking": 1.0, **{f"λ = k^−{exponent}": PowerDecay(exponent) for exponent in (0.2, 0.4, 0.6, 0.8)}}


class Estimate(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.x = torch.nn.Parameter(torch.zeros(UNKNOWNS, dtype=torch.float64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", type=Path, default=Path("sensor-fusion.png"))
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sensing = torch.randn(SENSORS, READINGS, UNKNOWNS, dtype=torch.float64) / 2
    readings = sensing @ torch.randn(UNKNOWNS, dtype=torch.float64) + 0.3 * torch.randn(SENSORS, READINGS)
    stacked = sensing.flatten(0, 1)
    optimum = torch.linalg.solve(
        stacked.T @ stacked + SENSORS * REGULARISATION * torch.eye(UNKNOWNS).double(), stacked.T @ readings.flatten()
    )
    graph = nx.DiGraph([*nx.cycle_graph(SENSORS, nx.DiGraph).edges, (0, 3), (4, 1), (2, 5)])
    step_sizes = (0.6 + 0.8 * torch.rand(SENSORS)).tolist()

    def loss(sensor: int, model: Estimate) -> torch.Tensor:
        return (sensing[sensor] @ model.x - readings[sensor]).square().sum() + REGULARISATION * model.x.square().sum()

    simulators = {
        name: Simulator(
            Estimate(),
            lambda x: torch.optim.SGD(x, 0.15),
            SENSORS,
            topology=graph,
            decay=decay,
            mixing="random",
            step_sizes=step_sizes,
            seed=0,
        )
        for name, decay in DECAYS.items()
    }
    errors: dict[str, list[float]] = {name: [] for name in DECAYS}
    seconds = dict.fromkeys(DECAYS, 0.0)
    for _ in range(options.steps):
        for name, simulator in simulators.items():  # In turn, so that all see the same load on the machine.
            start = time.perf_counter()
            simulator.step(loss)
            seconds[name] += time.perf_counter() - start
            errors[name].append(
                max(float((model.x.detach() - optimum).norm() / optimum.norm()) for model in simulator.models)
            )

    axes = Figure(figsize=(6, 3.8), dpi=120, layout="constrained").subplots()
    for name, simulator in simulators.items():
        axes.loglog(range(1, options.steps + 1), errors[name], label=name)
        ratios = (
            seconds[name] / seconds["plain tracking"],
            simulator.bytes_sent / simulators["plain tracking"].bytes_sent,
        )
        print(f"{name:15} error {errors[name][-1]:.1e}  time {ratios[0]:.2f} ×  bytes {ratios[1]:.2f} ×")
    axes.set(xlabel="Step k", ylabel="Worst sensor's relative error")
    axes.legend(frameon=False)
    axes.figure.savefig(options.plot)


if __name__ == "__main__":
    main()
