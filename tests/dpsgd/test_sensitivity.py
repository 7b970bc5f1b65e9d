"""Whatever the step does, one more record or patient moves the sum before noise by at most the clipping norm."""

import importlib
import random

import lightning as L
import numpy as np
import pytest
import torch
from dpsgd.sums import clipped_sum, stepping
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Net, loader, points, trainer
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize, one_hot, pad
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd.clipping import Factored, add_clipped

BOUND, STEP = 0.05, 3


def mixed(inputs, labels):
    targets = one_hot(labels, 3).float()
    return 0.6 * inputs + 0.4 * inputs.roll(1, 0), 0.6 * targets + 0.4 * targets.roll(1, 0)


def mixup_if(condition):
    def step(module, inputs, labels):
        inputs, labels = mixed(inputs, labels) if condition(module) else (inputs, labels)
        return cross_entropy(module(inputs), labels)

    return step


def every_other_call(module):
    module.calls = getattr(module, "calls", 0) + 1
    return module.calls % 2


def masked_mean(module, inputs, labels):
    """As people write it for CheXpert, with the uncertain findings left out."""
    known = (inputs[:, :3] > 0.5).float()
    losses = binary_cross_entropy_with_logits(module(inputs), one_hot(labels, 3).float(), reduction="none")
    return (losses * known).sum() / known.sum()


def contrastive(module, inputs, labels):
    features = normalize(module(inputs))
    return cross_entropy(module(inputs), labels) + (features @ features.T / 0.1).logsumexp(dim=1).mean()


def hardest_only(module, inputs, labels):
    return cross_entropy(module(inputs), labels, reduction="none").topk(max(len(labels) // 4, 1)).values.mean()


def learning_a_buffer(module, inputs, labels):
    module.network.centre.data.lerp_(inputs.mean(dim=0), 0.9)
    return cross_entropy(module(inputs - 2 * module.network.centre), labels)


def writing_a_weight(module, inputs, labels):
    module.network.bias.data += inputs[0, :3]
    return cross_entropy(module(inputs), labels)


def with_own_seed(module, inputs, labels):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return cross_entropy(module(inputs + torch.randn_like(inputs)), labels)


def with_buffer():
    network = nn.Linear(4, 3)
    network.register_buffer("centre", torch.zeros(4))
    return network


def plain(module, inputs, labels):
    return cross_entropy(module(inputs), labels)


def tied():
    shared = nn.Linear(4, 4)
    return nn.Sequential(shared, nn.Tanh(), shared, nn.Linear(4, 3))


def attention(**options):
    return nn.Sequential(
        nn.Linear(4, 8),
        nn.Unflatten(1, (2, 4)),
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0, **options),
        nn.Flatten(),
        nn.Linear(8, 3),
    )


def padded_to_the_longest(records):
    longest = max(int(inputs.abs().max()) for inputs, _ in records)
    return default_collate([(pad(inputs, (0, longest)), label) for inputs, label in records])


STEPS = {
    "masked mean": lambda: stepping(masked_mean),
    "ignored labels": lambda: stepping(lambda m, x, y: cross_entropy(m(x), y, ignore_index=0)),
    "mixup": lambda: stepping(mixup_if(lambda m: True)),
    "mixup for some steps": lambda: stepping(mixup_if(lambda m: STEP <= m.global_step < 15)),
    "mixup by chance": lambda: stepping(mixup_if(lambda m: np.random.rand() < 0.7)),
    "mixup by a count of calls": lambda: stepping(mixup_if(every_other_call)),
    "mixup in a batch hook": lambda: stepping(plain, on_after_batch_transfer=lambda self, batch, _: mixed(*batch)),
    "class weights": lambda: stepping(lambda m, x, y: cross_entropy(m(x), y, weight=torch.tensor([1.0, 1, 50]))),
    "weights from the batch": lambda: stepping(
        lambda m, x, y: (cross_entropy(m(x), y, reduction="none") / y.bincount()[y]).sum()
    ),
    "batch statistics": lambda: stepping(lambda m, x, y: cross_entropy(m(x / x.abs().max()), y)),
    "batch norm without stored statistics": lambda: stepping(
        plain, nn.Sequential(nn.Unflatten(1, (1, 4)), nn.BatchNorm1d(1, track_running_stats=False), nn.Flatten())
    ),
    "contrastive term": lambda: stepping(contrastive),
    "hardest records only": lambda: stepping(hardest_only),
    "two views": lambda: stepping(lambda m, x, y: cross_entropy(m(torch.cat([x, -x])), y.repeat(2))),
    "a branch on a value": lambda: stepping(lambda m, x, y: plain(m, x, y) * (-1 if x.max() > 3 else 1)),
    "a shared random sign": lambda: stepping(lambda m, x, y: plain(m, x, y) * random.choice([-1, 1])),
    "a seed of its own": lambda: stepping(with_own_seed),
    "attention": lambda: stepping(plain, attention(batch_first=True)),
    "attention across the batch": lambda: stepping(plain, attention()),
    "tied weights": lambda: stepping(plain, tied()),
    "a buffer that learns": lambda: stepping(learning_a_buffer, with_buffer()),
    "a weight that is written": lambda: stepping(writing_a_weight, nn.Linear(4, 3)),
}
COLLATES = {
    "mixup in collate": (plain, lambda records: mixed(*default_collate(records))),
    "padding in collate": (lambda m, x, y: plain(m, x[:, -4:], y), padded_to_the_longest),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STEPS, *COLLATES])
@settings(max_examples=4)
@given(seed=st.integers(0, 1000), patients=st.booleans(), scale=st.sampled_from([1.0, 30.0]))
def test_one_more_record_or_patient(name, seed, patients, scale):
    torch.manual_seed(seed)
    patients &= "count of calls" not in name  # Within a patient that mixup has an effect, and is refused.
    step, collate = COLLATES.get(name, (None, None))
    module, generator = stepping(step) if step else STEPS[name](), np.random.default_rng(seed)
    records, place = list(points(24, seed)), generator.integers(3) * 12
    groups = generator.integers(9, size=24).tolist() if patients else None
    extra = [(scale * (inputs.abs() + 0.6), torch.tensor(2)) for inputs, _ in points(5 if patients else 1, seed + 1)]
    options = {"step": STEP * ("some steps" in name), "collate": collate, "seed": seed}
    without = clipped_sum(module, records, BOUND, groups=groups, **options)
    records[place:place] = extra
    if patients:
        groups[place:place] = ["new"] * len(extra)
    moved = (clipped_sum(module, records, BOUND, groups=groups, **options) - without).norm()
    assert without.norm() > 0
    assert moved <= BOUND * (1 + 1e-4)


@pytest.mark.parametrize("needs_loop", [False, True])
def test_dropout_s_draws_for_one_record_do_not_depend_on_the_others(needs_loop):
    """With the same secret draws on both sides, a record that counts moves the sum by C against one that does not."""

    def step(module, inputs, labels):
        counts = (inputs[:, 0] < 100).float()
        return (
            cross_entropy(module(inputs), labels, reduction="none") * (float(counts) if needs_loop else counts)
        ).sum()

    module, records = stepping(step, nn.Sequential(nn.Linear(4, 32), nn.Dropout(), nn.Linear(32, 3))), list(points(40))
    first = clipped_sum(module, records, BOUND)
    records[0] = (torch.full((4,), 200.0), records[0][1])
    assert (clipped_sum(module, records, BOUND) - first).norm() == pytest.approx(BOUND, rel=1e-3)


class Drawing(Dataset):
    """A record is what its transform drew, from each kind of generator."""

    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([float(torch.rand(())), np.random.rand(), random.random(), self.own.random()]), 0


@pytest.mark.system_entropy
@pytest.mark.parametrize("workers", [0, 1])
def test_no_seed_of_the_user_s_reaches_dropout_or_a_transform(workers):
    def drawn():
        def step(module, inputs, labels):
            of_step = [float(torch.rand(())), np.random.rand(), random.random(), module.own.random()]
            draws.append([*inputs[0].tolist(), *of_step])
            return plain(module, inputs, labels)

        L.seed_everything(0, workers=True)
        draws, module = [], stepping(step)
        module.own = random.Random(0)
        private = DPSGD(8.0, public_size=16)
        trainer(max_steps=1, callbacks=[private]).fit(module, DataLoader(Drawing(), 16, num_workers=workers))
        return np.array(draws)

    first, second = drawn(), drawn()
    assert len(set(first[:, 4])) == len(first) == 16
    assert not set(first.flat) & set(second.flat)


@pytest.mark.slow
def test_the_global_generators_do_not_tell_how_many_records_were_drawn():
    def after(count):
        L.seed_everything(0)
        module = Net(nn.Sequential(nn.Dropout(), nn.Linear(4, 3)))
        trainer(max_steps=2, callbacks=[DPSGD(8.0)]).fit(module, loader(Drawing(), count))
        return float(torch.rand(())), np.random.rand(), random.random()

    assert after(4) == after(8)


@pytest.mark.slow
@pytest.mark.parametrize("needs_loop", [False, True])
def test_a_layer_of_16_million_weights_is_clipped_to_the_bound(needs_loop):
    module = stepping(lambda m, x: (m(x) * (float(x[0, 0]) if needs_loop else 1)).sum(), nn.Linear(4096, 4096))
    assert 1 - 1e-5 < clipped_sum(module, [(torch.full((4096,), 0.3),)], 1.0).norm() <= 1


def test_a_gradient_whose_terms_cancel_is_clipped_to_the_bound():
    """On a blank image, a normalisation's gradients add up to zero over the positions."""
    network = nn.Sequential(
        nn.Conv2d(32, 64, 3), nn.InstanceNorm2d(64), nn.Flatten(), nn.Linear(576, 3).requires_grad_(False)
    )
    for value in (1.0, 1e3, 1e6):
        assert clipped_sum(stepping(plain, network), [(torch.full((32, 5, 5), value), 0)], 1e-4).norm() <= 1e-4


@pytest.mark.parametrize(("positions", "width", "units"), [(384, 768, 1), (49, 128, 32)])
@pytest.mark.parametrize("first_is_large", [False, True])
def test_huge_terms_that_cancel_cannot_move_the_sum_by_their_rounding(positions, width, units, first_is_large):
    weight = torch.zeros(width, width)
    for value in (1e9 * (1 + torch.rand(5))).bfloat16().float():
        inputs, backprops = (torch.randn(units, 1, width).repeat(1, positions, 1) for _ in range(2))
        inputs[0], backprops[0] = 1, value
        backprops[0, 0 if first_is_large else -1] = -value * (positions - 1)
        add_clipped(with_it := {}, {weight: Factored(inputs, backprops)}, 1.0)
        backprops[0] = 0
        add_clipped(without := {}, {weight: Factored(inputs, backprops)}, 1.0)
        assert (with_it[weight] - without[weight]).norm() < 0.01


def test_clipping_ignores_autocast():
    weight, gradients = torch.zeros(64), torch.rand(300, 64)
    add_clipped(plain_sum := {}, {weight: gradients}, 1.0)
    with torch.autocast("cpu", torch.bfloat16):
        add_clipped(cast_sum := {}, {weight: gradients}, 1.0)
    assert torch.equal(plain_sum[weight], cast_sum[weight])


def test_a_record_s_step_runs_without_tf32():
    seen = set()

    def step(module, inputs):
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        return module(inputs).sum()

    clipped_sum(stepping(step, nn.Linear(4, 2)), [(torch.rand(4),)] * 3, 1.0)
    assert seen == {"ieee"} != {torch.backends.cudnn.conv.fp32_precision}


def test_clipping_ignores_a_lower_precision_of_matrix_products():
    module, records = stepping(lambda m, x: m(x).sum(), nn.Linear(256, 256)), [(torch.full((256,), 0.3),)] * 64
    torch.set_float32_matmul_precision("medium")
    try:
        assert 64 * (1 - 1e-5) < clipped_sum(module, records, 1.0).norm() <= 64
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_step_that_writes_its_record_into_a_parameter_does_not_reach_the_others():
    def step(module, inputs, labels):
        with torch.no_grad():
            module.network.weight[labels] = inputs
        return plain(module, inputs, labels)

    module, records = stepping(step, nn.Linear(4, 3)), list(points(40))
    assert (clipped_sum(module, records, BOUND) - clipped_sum(module, records[:-1], BOUND)).norm() <= BOUND * 1.0001


def test_no_known_seed_decides_the_draws_of_other_records(tmp_path, monkeypatch):
    """One comes from a generator in another file, and one from a data set that seeds torch before collate draws."""
    (tmp_path / "own_augmentation.py").write_text("import numpy\nrng = numpy.random.default_rng(0)")
    monkeypatch.syspath_prepend(tmp_path)
    helper = importlib.import_module("own_augmentation")

    class Seeding(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            before = float(torch.rand(()))
            torch.manual_seed(index)
            return torch.tensor([before, helper.rng.random(), 0, 0]), 0

    def drawn(seed):
        def collate(records):
            draws.append([*records[0][0][:2].tolist(), float(torch.rand(()))])
            return default_collate(records)

        draws, helper.rng = [], np.random.default_rng(0)
        clipped_sum(Net(), Seeding(), BOUND, seed=seed, collate=collate)
        return np.array(draws)

    first, second = drawn(1), drawn(2)
    assert not set(first[:, :2].flat) & set(second[:, :2].flat)
    assert set(first[:, 2]) == {float(torch.rand((), generator=torch.Generator().manual_seed(n))) for n in range(8)}


def caching_by_shape(module, inputs, labels):
    if module.side != inputs.shape[-1]:
        module.side, module.ones = inputs.shape[-1], torch.ones(inputs.shape[-1])
    return cross_entropy(module(inputs * module.ones), labels)


def keeping_two_examples(module, inputs, labels):
    if len(module.examples) < 2:
        module.examples.append(inputs.detach())
    return cross_entropy(module(inputs), labels)


@pytest.mark.parametrize("step", [caching_by_shape, keeping_two_examples])
def test_a_record_of_another_shape_does_not_change_how_the_others_are_rounded(step):
    """It changes what the step keeps of the others. The loop would round their 16 bits in another way."""
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 32), nn.ReLU()]
    module = stepping(step, nn.Sequential(*layers, nn.Linear(32, 3)))
    module.side, module.ones, module.examples = 8, torch.ones(8), []
    records = [(torch.randn(3, side, side), torch.randint(3, ())) for side in [10] + [8] * 40]
    everyone, others, alone = (
        clipped_sum(module, own, 0.01, planned_for=41, precision="bf16-mixed")
        for own in (records, records[1:], records[:1])
    )
    assert (everyone - others - alone).norm() < 1e-4 * alone.norm()


def test_a_step_that_keeps_its_losses_in_16_bits_has_each_once_and_gives_the_plain_step_s_sum():
    def step(module, inputs, labels):
        module.losses.append((loss := cross_entropy(module(inputs), labels)).detach())
        return loss

    seen, records, options = [], list(points(30)), {"planned_for": 30, "precision": "bf16-mixed"}
    module = stepping(step, on_train_end=lambda own: seen.append(torch.stack(own.losses)))
    module.losses = []
    keeping, plain = (clipped_sum(own, records, 0.01, **options) for own in (module, Net(module.network)))
    assert keeping.equal(plain)
    assert seen[0].shape == (30,)
