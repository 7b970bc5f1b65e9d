"""The private step beside clipping by hand, and beside Opacus."""

import copy
import gc
import math
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
from dpsgd.sums import clipped_by_hand, clipped_sum, gradients_by_hand, stepping, with_notices
from lightning import Callback
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from support import Net, loader, points, trainer
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from lightning_wgt import UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd.gradients import chunks, units
from lightning_wgt.dpsgd.module_setup import set_new_variances, statistics_held
from lightning_wgt.models.networks import small_cnn


def assert_as_by_hand(module, records, *, loops=False, groups=None, tolerance=1e-5, **options):
    owners = range(len(records)) if groups is None else groups
    batches = [default_collate([r for r, own in zip(records, owners, strict=True) if own == o]) for o in set(owners)]
    set_new_variances(module)
    with statistics_held(module):
        rows = gradients_by_hand(module, batches)
    bound = float(rows.norm(dim=1).median())
    found, notices = with_notices(clipped_sum, module, records, bound, groups=groups, **options)
    expected = clipped_by_hand(rows, bound)
    assert (found - expected).norm() < tolerance * expected.norm()
    assert ("in a loop" in notices) == loops, notices
    return notices


def images(count=5, side=32):
    return [(image, number % 3) for number, image in enumerate(torch.rand(count, 3, side, side))]


def test_the_clipped_sum_is_that_of_opacus():
    network, records = small_cnn((3, 28, 28), 10), images(70, 28)
    wrapped, (inputs, labels) = GradSampleModule(copy.deepcopy(network)), default_collate(records)
    optimizer = DPOptimizer(
        torch.optim.SGD(wrapped.parameters(), 1), noise_multiplier=0, max_grad_norm=25.0, expected_batch_size=70
    )
    cross_entropy(wrapped(inputs), labels).backward()
    optimizer.clip_and_accumulate()
    expected = torch.cat([parameter.summed_grad.flatten() for parameter in wrapped.parameters()])
    assert (clipped_sum(Net(network), records, 25.0) - expected).norm() < 1e-4 * expected.norm()


class LoRA(nn.Module):
    def __init__(self, merged):
        super().__init__()
        self.base, self.merged = nn.Linear(3072, 3).requires_grad_(False), merged
        self.down, self.up = nn.Parameter(0.02 * torch.randn(2, 3072)), nn.Parameter(torch.randn(3, 2))

    def forward(self, inputs):
        inputs = inputs.flatten(1)
        if self.merged:
            return nn.functional.linear(inputs, self.base.weight + self.up @ self.down, self.base.bias)
        return self.base(inputs) + inputs @ self.down.T @ self.up.T


class Handwritten(nn.Module):
    """It uses `view`, one weight in three ways, and a parameter through a list of its own."""

    def __init__(self):
        super().__init__()
        self.convolution, self.layer = nn.Conv2d(3, 4, 8, 8), nn.Linear(64, 64)
        self.held = [self.layer.weight]

    def forward(self, inputs):
        features = self.convolution(inputs).relu_().view(len(inputs), -1)
        return self.layer(self.layer(features).tanh()) @ self.held[0][:3].T


def odd_layers():
    shared = nn.Linear(6, 6)
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1, padding_mode="reflect"),
        nn.PReLU(6),
        nn.Conv2d(6, 6, 3, groups=3),
        nn.InstanceNorm2d(6, affine=True),
        nn.Conv2d(6, 6, 3, padding="same"),
        nn.AdaptiveMaxPool2d((1, 6)),
        nn.Flatten(2),
        nn.GroupNorm(2, 6),
        shared,
        nn.ReLU(inplace=True),
        shared,
        nn.LayerNorm(6, bias=False),
        nn.Flatten(),
        nn.utils.parametrizations.weight_norm(nn.Linear(36, 3)),
    )


def with_a_head_that_is_not_zero(network):
    nn.init.normal_(network.heads.head.weight, std=0.1)
    return network


def hugging_face_vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    network = ViTForImageClassification(ViTConfig(**sizes, image_size=32, patch_size=8, num_labels=3))
    network.register_forward_hook(lambda _, inputs, output: output.logits)
    return network


NETWORKS = {
    "hugging face vit": hugging_face_vit,
    "odd layers": odd_layers,
    "handwritten": Handwritten,
    "LoRA": lambda: LoRA(merged=False),
    "LoRA, merged": lambda: LoRA(merged=True),
    "strides and dilation": lambda: nn.Sequential(
        nn.Conv2d(3, 4, (3, 2), (2, 3), (0, 2), (2, 1)), nn.Conv2d(4, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ),
    "channels last": lambda: small_cnn((3, 32, 32), 3).to(memory_format=torch.channels_last),
    "torchvision resnet18": lambda: torchvision.models.resnet18(num_classes=3),
    "torchvision mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=3, dropout=0),
    "torchvision vit": lambda: with_a_head_that_is_not_zero(
        torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3)
    ),
    "torchvision swin": lambda: torchvision.models.SwinTransformer(
        [4, 4], 16, [2, 2], [2, 2], [4, 4], stochastic_depth_prob=0, num_classes=3
    ),
    "timm efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "timm convnext": lambda: timm.create_model("test_convnext", num_classes=3),
    "timm vit": lambda: timm.create_model("test_vit", num_classes=3, img_size=32),
    "timm swin": lambda: timm.models.SwinTransformer(
        32, 4, num_classes=3, embed_dim=16, depths=(2, 2), num_heads=(2, 2), window_size=4, drop_path_rate=0
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name):
    assert_as_by_hand(Net(NETWORKS[name]()), images())


def test_a_u_net_for_volumes_with_dice():
    def step(module, volumes, masks):
        first, down, up, last = module.network
        skip = first(volumes)
        logits = last(torch.cat([skip, up(down(skip))], dim=1))
        shares, truth = logits.softmax(dim=1), one_hot(masks, 2).permute(0, 4, 1, 2, 3).float()
        dice = 2 * (shares * truth).sum(dim=(2, 3, 4)) / ((shares + truth).sum(dim=(2, 3, 4)) + 1)
        return 1 - dice.mean() + cross_entropy(logits, masks)

    def stage(inputs):
        return nn.Conv3d(inputs, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU(inplace=True)

    parts = [nn.Sequential(*stage(1)), nn.Sequential(nn.MaxPool3d(2), *stage(4)), nn.ConvTranspose3d(4, 4, 2, 2)]
    records = [(volume, (volume[0] > 0.5).long()) for volume in torch.rand(6, 1, 4, 4, 4)]
    assert_as_by_hand(stepping(step, nn.ModuleList([*parts, nn.Conv3d(8, 2, 1)])), records)


@pytest.mark.parametrize("name", ["handwritten", "channels last", "torchvision vit"])
def test_a_patient_s_images_are_averaged_and_clipped_once(name):
    assert_as_by_hand(Net(NETWORKS[name]()), images(9), groups=list("abcacadde"))


def test_chunks_leave_out_no_record_and_repeat_none(monkeypatch):
    monkeypatch.setattr(chunks, "_VALUES_IN_A_CHUNK", {"cpu": (500, 500)})
    assert_as_by_hand(Net(), list(points(61)))


def adversarial(module, inputs, labels):
    inputs = inputs.detach().requires_grad_()
    (slope,) = torch.autograd.grad(cross_entropy(module(inputs), labels), inputs, create_graph=True)
    return cross_entropy(module(inputs + 0.1 * slope.sign()), labels) + slope.square().sum()


def reversing(module, inputs, labels):
    hidden = module.network[0](inputs)
    if hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return cross_entropy(module.network[1:](hidden), labels)


@pytest.mark.parametrize(
    ("step", "loops"),
    [
        (lambda m, x, y: cross_entropy(m(x), y) + 0.1 * m.network[2].weight.square().sum(), False),
        (lambda m, x, y: cross_entropy(m(x), y, weight=torch.tensor([1.0, 1, 5]), reduction="sum"), False),
        (lambda m, x, y: cross_entropy(m(x), y) * x.max().item(), True),
        (lambda m, x, y: cross_entropy(checkpoint(m, x, use_reentrant=False), y), True),
        (adversarial, True),
        (reversing, True),
    ],
)
def test_steps(step, loops):
    assert_as_by_hand(stepping(step), list(points(9)), loops=loops)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}])
def test_embeddings_of_padded_rows(options):
    network = nn.Sequential(nn.Embedding(6, 4, **options), nn.Flatten(), nn.Linear(20, 3))
    records = [(row * (torch.arange(5) < 3), number % 3) for number, row in enumerate(torch.randint(1, 6, (9, 5)))]
    assert_as_by_hand(Net(network), records, loops=bool(options))


class OfTheWholeChunk(torch.autograd.Function):
    """Its rule for vmap is wrong, in that it lets the records of a chunk meet."""

    forward = staticmethod(lambda values: values.clone())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, slope: slope)
    vmap = staticmethod(lambda _, axes, values: (values - values.mean(), axes[0]))


@torch.library.custom_op("tests::of_the_whole_chunk", mutates_args=())
def of_the_whole_chunk(values: torch.Tensor) -> torch.Tensor:
    return values.clone()


of_the_whole_chunk.register_vmap(OfTheWholeChunk.vmap)


SCRIPTED = torch.jit.CompilationUnit("def f(h):\n  return h.tanh()\n")


def unseen(inputs):
    with torch._C.DisableTorchFunction():
        return inputs.mul_(1)


def caught(inputs):
    try:
        return inputs * inputs.max().item()
    except Exception:
        return inputs


def packed(inputs):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), lambda saved: saved - saved.mean()):
        return inputs.exp()


def written_through_a_view(inputs):
    turned = inputs.expand(2, 4).clone()
    turned.view(-1)[0] = 0
    return turned[:1]


def written_by_index(inputs):
    table = inputs.new_zeros(2, 2, 1)
    table[:, torch.tensor([1, 0])] = inputs.view(2, 2, 1)
    return table.view(1, 4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (OfTheWholeChunk.apply, "the autograd function OfTheWholeChunk"),
        (lambda h: h + of_the_whole_chunk(h.detach()), "of_the_whole_chunk"),
        (lambda h: SCRIPTED.f(h), "TorchScript"),
        (unseen, "code that cannot be followed"),
        (caught, "item"),
        (packed, "hooks on saved tensors"),
        (written_through_a_view, "in place to a reshaped tensor"),
        (written_by_index, "both as index and as value"),
        (lambda h: torch.rnn_tanh_cell(h, h, torch.eye(4), torch.eye(4)), "rnn_tanh_cell"),
        (lambda h: h + 0 * torch.poisson(torch.ones(4)), "poisson"),
        (lambda h: h + 0 * torch.autograd.grad(h.sum(), h)[0], "grad"),
        (lambda h: nn.functional.instance_norm(h[None], torch.zeros(1), torch.ones(1))[0], "statistics that learn"),
        (lambda h: h * torch.linspace(0, 1, 4).median().item() * torch.from_numpy(np.ones(4, np.float32)), None),
        (lambda h: nn.functional.l1_loss(h, 0 * h, reduction="none", weight=torch.arange(4.0)[None]), None),
    ],
)
def test_what_is_not_listed_runs_in_the_loop_and_is_named(change, cause):
    network = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    module = stepping(lambda m, x, y: cross_entropy(m.network[1](change(m.network[0](x))), y), network)
    assert (cause or "") in assert_as_by_hand(module, list(points(9)), loops=bool(cause))


@pytest.mark.parametrize("wrong", [6, -1])
@pytest.mark.parametrize("look_up", [lambda m, x: m(x), lambda m, x: m.network.weight.T @ one_hot(x, 6).T.float()])
def test_an_index_out_of_range_fails_as_in_the_loop_and_reaches_no_other_record(look_up, wrong):
    module = stepping(lambda m, x: look_up(m, x).sum(), nn.Embedding(6, 4))
    with pytest.raises(UsageError, match=r"out of range|Class values"):
        clipped_sum(module, [(torch.tensor(index),) for index in (1, 2, wrong, 3)], 1.0)


def test_a_step_cannot_tell_a_text_field_from_text():
    def step(module, inputs, labels, names):
        return cross_entropy(module(inputs), labels) * (2 if isinstance(names[0], str) else -1)

    assert_as_by_hand(stepping(step), [(*record, "scan.png") for record in points(5)])


def test_a_record_on_which_squeeze_fails_changes_nothing_for_the_others():
    def step(module, inputs, labels):
        logits = module(inputs).squeeze()
        return (logits[0, 0] if labels.item() > 2 else logits.softmax(dim=0)[..., 0]).sum()

    module, records = stepping(step), list(points(6))
    odd = [(records[0][0], torch.tensor(3))]
    expected = clipped_sum(module, odd, 0.1) + clipped_sum(module, records, 0.1)
    torch.testing.assert_close(clipped_sum(module, odd + records, 0.1), expected, atol=1e-6, rtol=0)


def test_a_scripted_network(monkeypatch):
    module, records = Net(torch.jit.trace(Net().network, torch.zeros(1, 4))), list(points(5))
    monkeypatch.setattr(copy, "deepcopy", lambda value, *_: value)  # A copy of it cannot be trained.
    expected = clipped_by_hand(gradients_by_hand(module, [default_collate([record]) for record in records]), 0.1)
    torch.testing.assert_close(clipped_sum(module, records, 0.1), expected, atol=1e-6, rtol=0)


def test_images_of_different_sizes():
    network = nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert_as_by_hand(Net(network), images(3, 8) + images(2, 9) + images(1, 8))


def test_bf16_stays_close():
    assert_as_by_hand(Net(small_cnn((3, 32, 32), 3)), images(), tolerance=0.2, precision="bf16-mixed")


@pytest.mark.parametrize("needs_loop", [False, True])
def test_squeeze_keeps_the_axis_of_the_batch(needs_loop):
    def step(module, inputs, labels):
        factor = float(inputs.max() < 99) if needs_loop else 1
        return factor * binary_cross_entropy_with_logits(module(inputs).squeeze(), labels.float())

    records, network = [(inputs, label > 0) for inputs, label in points(6)], nn.Linear(4, 1)
    expected = gradients_by_hand(stepping(step, network), [default_collate(records)])[0] * 6
    torch.testing.assert_close(clipped_sum(stepping(step, network), records, 99.0), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("place", [0, 3])
def test_a_record_whose_gradient_is_not_finite_counts_as_zero(bad, place):
    module, records = stepping(lambda m, x, y: m(x).square().mean(), nn.Linear(4, 30)), list(points(8))
    expected = clipped_sum(module, records, 0.5)
    records.insert(place, (torch.full((4,), bad), records[0][1]))
    torch.testing.assert_close(clipped_sum(module, records, 0.5), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("skipped", [None, torch.tensor(0.0)])
def test_a_record_that_the_step_skips_counts_as_zero(skipped):
    module, records = stepping(lambda m, x, y: cross_entropy(m(x), y) if y.all() else skipped), list(points(12))
    expected = clipped_sum(Net(module.network), [record for record in records if record[1]], 0.5)
    torch.testing.assert_close(clipped_sum(module, records, 0.5), expected, atol=1e-6, rtol=0)


def test_stochastic_depth_draws_for_each_record_without_a_loop():
    module = stepping(lambda m, x: torchvision.ops.stochastic_depth(m(x), 0.5, "row").sum(), nn.Linear(64, 1, False))
    found, notices = with_notices(clipped_sum, module, [(row,) for row in torch.eye(64)], 9.0)
    assert 16 < int((found > 1).sum()) < 48
    assert "loop" not in notices


@pytest.mark.slow
@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_normalisation_keeps_up_with_the_weights(normalise):
    module = Net(nn.Sequential(normalise(nn.Linear(4, 8)), nn.Linear(8, 3)), lambda p: torch.optim.SGD(p, 1.0))
    trainer(max_epochs=3, callbacks=[DPSGD(8.0, public_size=64)]).fit(module, loader())
    module.eval()(torch.zeros(1, 4))
    assert torch.linalg.matrix_norm(module.network[0].weight, 2) < 1.3


def test_squeeze_is_left_alone_where_the_step_works_with_it():
    step = stepping(lambda m, x, y: cross_entropy(m(torch.stack([row[None].squeeze() for row in x])), y))
    assert_as_by_hand(step, list(points(12)))


def test_a_layer_s_input_that_is_changed_in_place_under_bf16():
    def step(module, inputs, labels, needs_loop):
        hidden = inputs.clone()
        hidden += module(hidden)
        return cross_entropy(hidden, labels) * (1 + 0 * float(inputs.sum()) if needs_loop else 1)

    layer, records = nn.Linear(4, 4), list(points(12))
    first, second = (
        clipped_sum(stepping(partial(step, needs_loop=loops), layer), records, 0.1, precision="bf16-mixed")
        for loops in (False, True)
    )
    assert (first - second).norm() < 0.02 * second.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "network", [lambda: small_cnn((3, 32, 32), 3), lambda: timm.create_model("test_vit", img_size=32)]
)
def test_no_step_leaves_its_tensors_to_the_garbage_collector_or_for_good(network):
    class Counting(Callback):
        def on_train_batch_end(self, *_):
            counts.append(sum(issubclass(type(held), torch.Tensor) for held in gc.get_objects()))

    counts = []
    gc.disable()
    try:
        trainer(max_steps=6, callbacks=[DPSGD(8.0, public_size=8), Counting()]).fit(
            Net(network()), loader(images(8), 8)
        )
    finally:
        gc.enable()
    assert counts[-1] == counts[2]


@pytest.mark.parametrize(
    "network", [lambda: small_cnn((3, 32, 32), 3), lambda: timm.create_model("test_vit", img_size=32)]
)
def test_the_record_that_runs_alone_needs_a_backward_pass_in_the_first_step_only(network, monkeypatch):
    calls, alone = [], units.UnitSteps._alone
    monkeypatch.setattr(units.UnitSteps, "_alone", lambda *args: calls.append(alone(*args)) or calls[-1])
    trainer(max_steps=3, callbacks=[DPSGD(8.0, public_size=8)]).fit(Net(network()), loader(images(8), 8))
    assert [call.gradients is None for call in calls] == [False, True, True]
