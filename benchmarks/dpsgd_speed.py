"""One private step of the default CNN beside Opacus's own modes and a step without privacy, on one core."""

import argparse
import copy
import time
import warnings
from collections.abc import Callable

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_wgt.dpsgd.per_sample import Recording
from lightning_wgt.dpsgd.plan import Plan, Sampling
from lightning_wgt.dpsgd.sampling import Piece
from lightning_wgt.dpsgd.step import PrivateStep, set_gradients
from lightning_wgt.models.networks import small_cnn
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource

NOISE, BOUND = 2.0, 20.0
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]
"""Takes one step, and returns the clipped sum if it has one."""


def without_privacy(network: nn.Module, batch: int) -> Step:
    optimizer = torch.optim.SGD(network.parameters(), 0.0)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        cross_entropy(network(images), labels).backward()
        optimizer.step()

    return step


def ours(network: nn.Module, batch: int) -> Step:
    parameters = list(network.parameters())
    optimizer, ledger = torch.optim.SGD(parameters, 0.0), Ledger(Budget(1, 1e-5))
    plan = Plan(Sampling(100 * batch, 0.01, 1), NOISE, BOUND, 100)
    ledger.fits(plan.event, plan.steps)
    private = PrivateStep(plan, ledger, NoiseSource())

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        recording = Recording(network, parameters, batch)
        cross_entropy(network(images), labels).backward()
        private.add(recording, Piece(0, batch), batch)
        recording.close()
        clipped = torch.cat([private._sums[parameter].flatten() for parameter in parameters])
        set_gradients(parameters, private.release(parameters))
        optimizer.step()
        return clipped

    return step


def opacus(network: nn.Module, batch: int, *, ghost: bool = False) -> Step:
    # Opacus unfolds with strides that assume the default memory layout.
    network = network.to(memory_format=torch.contiguous_format)
    wrapped = GradSampleModuleFastGradientClipping(network, max_grad_norm=BOUND) if ghost else GradSampleModule(network)
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        torch.optim.SGD(wrapped.parameters(), 0.0),
        noise_multiplier=NOISE,
        max_grad_norm=BOUND,
        expected_batch_size=batch,
    )
    loss = DPLossFastGradientClipping(wrapped, optimizer, nn.CrossEntropyLoss()) if ghost else cross_entropy

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss(wrapped(images), labels).backward()
        optimizer.step()
        return torch.cat([parameter.summed_grad.flatten() for parameter in wrapped.parameters()])

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[128, 512])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    network = small_cnn((1, 28, 28), 10)
    for batch in options.batch:
        images, labels = torch.rand(batch, 1, 28, 28), torch.randint(10, (batch,))
        steps = {
            "no privacy": without_privacy(copy.deepcopy(network), batch),
            "DPSGD": ours(copy.deepcopy(network), batch),
            "Opacus hooks": opacus(copy.deepcopy(network), batch),
            "Opacus ghost": opacus(copy.deepcopy(network), batch, ghost=True),
        }
        best, sums = dict.fromkeys(steps, torch.inf), {}
        for _ in range(8):
            for name, step in steps.items():
                start = time.perf_counter()
                sums[name] = step(images, labels)
                best[name] = min(best[name], time.perf_counter() - start)
        gap = (sums["DPSGD"] - sums["Opacus hooks"]).norm() / sums["Opacus hooks"].norm()
        print(f"Batch {batch}: the clipped sums of DPSGD and Opacus differ by {gap:.0e}")
        for name, seconds in best.items():
            print(
                f"  {name:13} {1000 * seconds:6.1f} ms  {seconds / best['no privacy']:.2f} × no privacy  "
                f"{seconds / best['DPSGD']:.2f} × DPSGD"
            )


if __name__ == "__main__":
    main()
