"""The paper's two equations in plain NumPy, on least squares. Nothing here comes from the package."""

import lightning as L
import numpy as np
import torch

SIZE = 5
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05),
    "decayed": lambda parameters: torch.optim.SGD(parameters, 0.05, weight_decay=0.3),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.05),
}


def problem(agent):
    generator = np.random.default_rng(agent)
    return generator.normal(size=(7, SIZE)) / 2, generator.normal(size=7) + agent


def gradients(x):
    return np.stack([problem(i)[0].T @ (problem(i)[0] @ x[i] - problem(i)[1]) for i in range(len(x))])


def optimum(agents, weights=None):
    weights = np.ones(agents) if weights is None else weights
    terms = [(w * m.T @ m, w * m.T @ b) for w, (m, b) in zip(weights, map(problem, range(agents)), strict=True)]
    return np.linalg.solve(sum(term[0] for term in terms), sum(term[1] for term in terms))


def one_peer(agents, step, weight):
    hop = 2 ** (step % max(1, int(np.ceil(np.log2(agents)))))
    return (1 - weight) * np.eye(agents) + weight * np.roll(np.eye(agents), hop, axis=0)


def one_peer_exponential(agents, step):
    return one_peer(agents, step, 1 / 2), one_peer(agents, step, 1 / 2)


def staggered(share):
    return lambda agents, step: (one_peer(agents, step, 2 / 3), one_peer(agents, step - 1, share))


def follow_the_paper(
    agents, steps, decay, optimizer="sgd", matrices=one_peer_exponential, step_sizes=1.0, extra=(0, 0), warm_up=1
):
    """x after each step. With momentum, what is tracked is the momentum of each agent's weighted gradient.

    `extra` adds to that gradient what the agent has gained through B: in all, and at the last step.
    """
    beta = 0.9 if optimizer in ("momentum", "adam") else 0.0
    alpha = 0.05 * np.reshape(step_sizes, (-1, 1))

    def weighted(x, k):
        return decay(k) * (gradients(x) + (0.3 * x if optimizer == "decayed" else 0))

    x = np.ones((agents, SIZE))
    local = weighted(x, 0)
    y, earlier_y, squares, gained, history = local, 0, 0, 0, []
    for k in range(steps):
        a, b = matrices(agents, k)
        direction = y
        if optimizer == "adam":
            squares = 0.999 * squares + 0.001 * (y - beta * earlier_y) ** 2
            direction = (
                np.sqrt(agents) * 0.1 * y / (1 - 0.9 ** (k + 1)) / (np.sqrt(squares / (1 - 0.999 ** (k + 1))) + 1e-8)
            )
        x = a @ (x - alpha * min(1, (k + 1) / warm_up) * direction)
        following = beta * local + weighted(x, k + 1)
        gained = gained + b @ y - y
        added = extra[0] * gained + extra[1] * (b @ y - y)
        y, earlier_y, local = b @ y + following + added - local, y, following + added
        history.append(x)
    return np.stack(history)


def follow_exact_steps(agents, steps, decay, optimizer, gossip=(), put_off=0.0, step_sizes=1.0):
    """x after each step, where all but the steps in `gossip` take the mean. With no such step it is all-reduce."""
    beta = 0.9 if optimizer in ("momentum", "adam") else 0.0
    x, momentum, squares, gained, inflow, history = np.ones((agents, SIZE)), 0, 0, 0, 0, []
    for k in range(steps):
        y = decay(k) * (gradients(x) + (0.3 * x if optimizer == "decayed" else 0))
        y = y + gained / 4 + beta * inflow if gossip else np.tile(y.mean(axis=0), (agents, 1))
        direction = momentum = beta * momentum + y
        if optimizer == "adam":
            squares = 0.999 * squares + 0.001 * y**2
            direction = 0.1 * momentum / (1 - 0.9 ** (k + 1)) / (np.sqrt(squares / (1 - 0.999 ** (k + 1))) + 1e-8)
            direction *= np.sqrt(agents) if gossip else 1
        pace = 1 if beta else 1 - put_off if k in gossip else 1 + put_off if k - 1 in gossip else 1
        a = one_peer(agents, k, 2 / 3) if k in gossip else np.full((agents, agents), 1 / agents)
        x = a @ (x - 0.05 * np.reshape(step_sizes, (-1, 1)) * pace * direction)
        inflow = 0 if k in gossip else momentum.mean(axis=0) - momentum
        gained = gained + inflow
        history.append(x)
    return np.stack(history)


class LeastSquares(L.LightningModule):
    def __init__(self, optimizer="sgd"):
        super().__init__()
        self.x = torch.nn.Parameter(torch.ones(SIZE, dtype=torch.float64))
        self.optimizer_name = optimizer
        self.seen = {"gradient": [], "y": [], "x": []}

    def loss(self, agent):
        matrix, target = map(torch.from_numpy, problem(agent))
        return (matrix @ self.x - target).square().sum() / 2

    def training_step(self, batch, batch_idx):
        return self.loss(self.global_rank)

    def on_before_optimizer_step(self, optimizer):
        self.seen["gradient"].append(self.x.grad.numpy().copy())

    def on_train_batch_end(self, *args):
        self.seen["y"].append(self.x.grad.numpy().copy())
        self.seen["x"].append(self.x.detach().numpy().copy())

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer_name](self.parameters())
