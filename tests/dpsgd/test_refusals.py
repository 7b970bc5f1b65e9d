"""Set-ups under which the reported ε would be false."""

import csv
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import LightningDataModule
from lightning.pytorch.callbacks import Callback, EMAWeightAveraging, GradientAccumulationScheduler, LearningRateFinder
from lightning.pytorch.loggers import CSVLogger
from support import Net, bars, loader, points, trainer, write_folders
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils import data
from torchmetrics.functional.classification import binary_accuracy
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from lightning_wgt import ImageDataModule, Notice, UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.data.images import ImageSet


def stepping(loss, network=None):
    class Custom(Net):
        def training_step(self, batch, batch_idx):
            return loss(self, *batch)

    return Custom(network)


def mixed(inputs, labels):
    order = torch.randperm(len(inputs))
    targets = one_hot(labels, 3).float()
    return 0.7 * inputs + 0.3 * inputs[order], 0.7 * targets + 0.3 * targets[order]


def with_mixup(module, inputs, labels, condition=True):
    inputs, labels = mixed(inputs, labels) if condition else (inputs, labels)
    return cross_entropy(module(inputs), labels)


def learning_a_buffer(module, inputs, labels):
    module.network.seen += inputs.mean()
    return cross_entropy(module(inputs), labels)


def with_buffer(persistent=True):
    network = nn.Linear(4, 3)
    network.register_buffer("seen", torch.zeros(()), persistent)
    return network


def refused(module, message, train=None, callbacks=(), **options):
    with pytest.raises(UsageError, match=message):
        trainer(**{"max_epochs": 1, **options}, callbacks=[*callbacks, DPSGD(8.0)]).fit(module, train or loader())
    assert all(len(file.read_text().splitlines()) == 1 for file in Path().rglob("*.jsonl")), "budget was spent"


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (with_mixup, "mixup"),
        (lambda m, x, y: with_mixup(m, x, y, np.random.rand() < 0.2), "mixup"),
        (lambda m, x, y: with_mixup(m, x, y, m.global_step > 5), "mixup"),
        (lambda m, x, y: cross_entropy(m(x - x.mean(dim=0)), y), "batch statistics"),
        (lambda m, x, y: cross_entropy(m(x / x.max()), y), "batch statistics"),
        (lambda m, x, y: cross_entropy(m(x), y, weight=torch.tensor([1.0, 1, 5])), "class weights"),
        (lambda m, x, y: cross_entropy(m(x), y).sqrt(), "other records"),
        (lambda m, x, y: cross_entropy(m(x), y) * len(x) ** 0.5, "size of its batch"),
        (lambda m, x, y: cross_entropy(m(torch.cat([x, -x])), y.repeat(2)), "Two views"),
        (lambda m, x, y: cross_entropy(m(x + np.random.default_rng().random()), y), "global generators"),
        (lambda m, x, y: cross_entropy(m(x) + x @ m.network[0].weight[:3].T, y), "outside the forward"),
        (lambda m, x, y: cross_entropy(m(x.view(8, 4)), y), "any batch size"),
    ],
)
def test_a_step_in_which_records_interact(loss, message):
    refused(stepping(loss), message)


def test_mixup_in_the_collate_function_or_a_batch_hook():
    def collate(records):
        return mixed(*data.default_collate(records))

    class InHook(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return mixed(*batch)

    refused(Net(), "mixup", loader(collate_fn=collate))
    refused(InHook(), "mixup")


class Hooked(LightningDataModule):
    def __init__(self, hook):
        super().__init__()
        self.hook, self.mean, self.batches = hook, torch.zeros(4), 0

    def train_dataloader(self):
        return loader()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.batches += 1
        return self.hook(self, *batch)


def test_a_data_module_s_hook_that_mixes_late_or_learns():
    refused(Net(), "mixup", Hooked(lambda own, x, y: mixed(x, y) if own.trainer.global_step > 5 else (x, y)))
    refused(Net(), "DPSGD", Hooked(lambda own, x, y: (x - own.mean.lerp_(x.mean(dim=0), 0.1), y)))


def test_made_up_records_leave_no_trace_in_a_data_module():
    counting = Hooked(lambda own, x, y: (x, y))
    trainer(max_steps=3, callbacks=[DPSGD(8.0)]).fit(Net(), counting)
    assert counting.batches == 3


class Centring:
    """Its hook takes a statistic of the batch, which comes back through a closure over the object or a part of it."""

    def __init__(self, through):
        super().__init__()
        stats = self.stats = {"mean": 0}
        self.centre = (lambda x: x - self.mean) if through == "self" else (lambda x: x - stats["mean"])

    def train_dataloader(self):
        return loader()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.mean = self.stats["mean"] = batch[0].mean(dim=0)
        return self.centre(batch[0]), batch[1]


@pytest.mark.parametrize("through", ["self", "a part"])
def test_batch_statistics_that_pass_through_a_closure(through):
    refused(type("Own", (Centring, Net), {})(through), "batch statistics")
    refused(Net(), "batch statistics", type("Own", (Centring, LightningDataModule), {})(through))


def test_class_weights_that_a_data_module_hands_to_the_loss():
    def weigh(own, inputs, labels):
        own.weights = 1 / (1 + labels.bincount(minlength=3))
        return inputs, labels

    counting = Hooked(weigh)
    counting.weights = torch.ones(3)
    refused(
        stepping(lambda m, x, y: (counting.weights[y] * cross_entropy(m(x), y, reduction="none")).mean()),
        "DPSGD",
        counting,
    )


def test_made_up_records_leave_no_trace_in_what_a_step_reaches():
    class Plain(LightningDataModule):
        def train_dataloader(self):
            return loader()

    def step(module, inputs, labels):
        module.trainer.datamodule.steps.append(module.global_step)
        if module.global_step > 1:
            module.network[0].requires_grad_(False)
            module.trainer.optimizers[0].param_groups[0]["lr"] = 0.01
        return cross_entropy(module(inputs), labels)

    class Watching(Callback):
        def on_train_batch_start(self, fitting, module, *_):
            settings.append((fitting.optimizers[0].param_groups[0]["lr"], module.network[0].weight.requires_grad))

    source, settings, module = Plain(), [], stepping(step)
    source.steps, module.lock = [], threading.Lock()
    trainer(max_steps=3, callbacks=[DPSGD(8.0), Watching()]).fit(module, source)
    assert (source.steps, settings) == ([0, 1, 2], [(0.1, True)] * 3)


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_train_batch_end"])
@pytest.mark.parametrize(("off", "on"), [(False, True), (0.0, 0.2), (None, mixed)])
def test_mixup_that_a_hook_switches_on_is_refused_before_its_first_step(hook, off, on):
    def step(module, inputs, labels):
        module.mixed_steps += [module.global_step] * bool(module.mixup)
        return with_mixup(module, inputs, labels, module.mixup)

    module = stepping(step)
    module.mixup, module.mixed_steps = off, []
    setattr(type(module), hook, lambda own, *_: setattr(own, "mixup", on))
    with pytest.raises(UsageError, match="mixup"):
        trainer(max_epochs=1, callbacks=[DPSGD(8.0)]).fit(module, loader())
    assert module.mixed_steps == []


def test_mixup_in_a_callback_s_hook_on_a_layer():
    class Manifold(Callback):
        order = slice(None)

        def on_fit_start(self, fitting, module):
            module.network[1].register_forward_hook(lambda layer, inputs, output: output + output[self.order])

        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            self.order = torch.randperm(len(batch[0]))

    refused(Net(), "mixup", callbacks=[Manifold()])


def test_made_up_records_reach_no_data_set_schedule_writer_or_callback_of_the_module():
    class Watching(Callback):
        batches = 0

        def count(self, *_):
            self.batches += 1

    def step(module, inputs, labels):
        module.records.augment &= module.global_step < 2
        module.seen.append((next(module.schedule, None), module.records.augment))
        module.own_logger.log_metrics({"own": 1})
        module.writer.log_metrics({"own": 1})
        return cross_entropy(module(inputs), labels)

    module, watching, logger = stepping(step), Watching(), CSVLogger("logs")
    module.network[1].register_forward_hook(watching.count)
    module.records, module.schedule, module.seen = points(), iter(range(3)), []
    module.records.augment, module.own_logger, module.writer = True, logger, logger.experiment
    trainer(max_steps=3, callbacks=[DPSGD(8.0), watching], logger=logger).fit(module, loader(module.records))
    assert (module.seen, watching.batches) == ([(0, True), (1, True), (2, False)], 3)
    rows = csv.DictReader(next(Path("logs").rglob("metrics.csv")).read_text().splitlines())
    assert sum(bool(row["own"]) for row in rows) == 6


def test_a_gradient_hook_gets_a_notice_and_is_kept():
    module = Net()
    module.network[0].weight.register_hook(torch.zeros_like)
    with pytest.warns(Notice, match=r"gradient hook on network\.0\.weight"):
        trainer(max_steps=1, callbacks=[DPSGD(8.0)]).fit(module, loader())
    module.zero_grad()
    module(torch.ones(1, 4)).sum().backward()
    assert not module.network[0].weight.grad.any()


def test_mixup_in_a_callback():
    class Mixing(Callback):
        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            batch[0].copy_(mixed(*batch)[0])

    refused(Net(), "changed the batch", callbacks=[Mixing()])


def test_mixup_on_records_of_a_custom_class():
    records = [SimpleNamespace(inputs=inputs, label=label) for inputs, label in points()]
    refused(
        stepping(with_mixup),
        "mixup",
        loader(records, collate_fn=lambda some: data.default_collate([(r.inputs, r.label) for r in some])),
    )


def test_a_buffer_that_learns():
    class InHook(Net):
        def on_after_backward(self):
            self.network.seen += 1

    refused(stepping(learning_a_buffer, with_buffer()), "network.seen learns")
    refused(InHook(with_buffer()), "network.seen changed")
    refused(InHook(with_buffer(persistent=False)), "network.seen changed")
    refused(Net(nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3))), "track_running_stats")


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(points())


POINTS = points()


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (loader(sampler=data.WeightedRandomSampler([1.0] * 64, 64)), "WeightedRandomSampler"),
        (data.DataLoader(POINTS, batch_sampler=[[0, 1], [2, 3]]), "batch sampler"),
        (loader(data.Subset(POINTS, [0, 0, 1, 2])), "more than once"),
        (loader(data.ConcatDataset([POINTS, data.Subset(POINTS, [5])])), "more than once"),
        (loader(sampler=data.SubsetRandomSampler([1, 1, 2])), "more than once"),
        (loader(POINTS + data.TensorDataset(*(tensor[3:5] for tensor in POINTS.tensors))), "more than once"),
        ([loader(), loader()], "one DataLoader"),
    ],
)
def test_a_loader_that_poisson_sampling_cannot_replace(train, message):
    refused(Net(), message, train)


def test_an_iterable_dataset():
    with pytest.raises(UsageError, match="IterableDataset"):
        trainer(max_steps=2, callbacks=[DPSGD(1.0)]).fit(Net(), loader(Stream()))


def test_patients():
    images = ImageSet(
        np.random.rand(20, 1, 2, 2).astype("f4"), [0, 1] * 10, "ab", groups=np.arange(20, dtype="u8") // 2
    )
    refused(
        Net(nn.Sequential(nn.Flatten(), nn.Linear(4, 3))),
        "patient",
        ImageDataModule(images, train_transform=torch.clone),
    )


def test_trainer_settings():
    manual = Net()
    manual.automatic_optimization = False
    refused(manual, "automatic optimisation")
    refused(Net(optimizer=torch.optim.LBFGS), "LBFGS")
    refused(Net(), "length of the run", max_epochs=-1)
    refused(Net(), "GradientAccumulationScheduler", callbacks=[GradientAccumulationScheduler({0: 2})])
    refused(Net(), "LearningRateFinder", callbacks=[type("Mine", (LearningRateFinder,), {})()])


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: cross_entropy(m(x + 0.1 * torch.randn_like(x)), y),
        lambda m, x, y: cross_entropy(m(x), y) + cross_entropy(m(-x), y),
        lambda m, x, y: cross_entropy(m(x), y, weight=torch.tensor([1.0, 1, 5]), reduction="none").mean(),
    ],
)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_what_keeps_each_record_to_its_own_row_is_accepted(loss, precision):
    private = DPSGD(8.0)
    network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3)))
    trainer(max_epochs=1, precision=precision, callbacks=[private]).fit(stepping(loss, network), loader(num_workers=1))
    assert 7.9 < private.spent <= 8


def test_a_penalty_term_gets_a_warning_that_names_it():
    module = stepping(lambda m, x, y: cross_entropy(m(x), y) + 0.01 * m.network[2].weight.square().sum())
    with pytest.warns(Notice, match=r"penalty term on network\.2\.weight"):
        trainer(max_steps=1, callbacks=[DPSGD(8.0)]).fit(module, loader())


def test_the_optimiser_never_sees_the_raw_loss():
    seen = []

    class Curious(torch.optim.SGD):
        def step(self, closure):
            seen.append(closure())
            super().step()

    trainer(max_steps=2, callbacks=[DPSGD(8.0)]).fit(
        Net(optimizer=lambda parameters: Curious(parameters, 0.1)), loader()
    )
    assert seen == [None, None]


def convolutional(classes):
    return nn.Sequential(nn.Conv2d(1, classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_one_folder_under_two_transforms(tmp_path):
    root = write_folders(tmp_path / "scans", bars())
    refused(
        Net(convolutional(2)), "more than once", loader(ImageFolder(root, ToTensor()) + ImageFolder(root, ToTensor()))
    )


def test_padding_to_the_largest_record_of_a_batch():
    def padded(width_of):
        def collate(records):
            width = width_of(image.shape[2] for image, _ in records)
            return data.default_collate([(nn.functional.pad(x, (0, width - x.shape[2])), y) for x, y in records])

        return loader(bars(), collate_fn=collate)

    refused(Net(convolutional(2)), "size of the others", padded(max))
    trainer(max_steps=1, callbacks=[DPSGD(8.0)]).fit(Net(convolutional(2)), padded(lambda widths: 20))


def test_class_weights_behind_a_convolutional_head():
    module = stepping(lambda m, x, y: cross_entropy(m(x), y, weight=torch.tensor([1.0, 1, 50])), convolutional(3))
    refused(module, "class weights", loader(bars((9, 9, 9))))


def test_a_margin_that_is_met_and_a_kept_loss_do_not_stop_a_run():
    def hinge(module, inputs, labels):
        module.last = nn.functional.multi_margin_loss(module(inputs), labels)
        return module.last

    module, private = stepping(hinge), DPSGD(8.0)
    module.network[2].bias.data[0] = 50
    trainer(max_epochs=2, callbacks=[private]).fit(module, loader())
    assert private.spent > 7.9


def test_weight_averaging_with_pretrained_batch_norm():
    network = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    for _ in range(7):
        network(torch.randn(9, 4))
    mean = network[0].running_mean.clone()
    trainer(max_epochs=3, callbacks=[DPSGD(8.0), EMAWeightAveraging(decay=0.9)]).fit(Net(network), loader())
    torch.testing.assert_close(network[0].running_mean, mean)


def labelled(convert):
    features, labels = points().tensors
    return loader(data.TensorDataset(features, convert(labels)), 2)


@pytest.mark.parametrize(
    ("stored", "used"), [(lambda y: y.float(), lambda y: y.long()), (lambda y: y + 1, lambda y: y - 1)]
)
def test_labels_that_are_real_or_start_at_one_train_and_do_not_hide_class_weights(stored, used):
    weighted = stepping(lambda m, x, y: cross_entropy(m(x), used(y), weight=torch.tensor([1.0, 1, 5])))
    refused(weighted, "class weights", labelled(stored))
    private = DPSGD(8.0)
    trainer(max_epochs=1, callbacks=[private]).fit(
        stepping(lambda m, x, y: cross_entropy(m(x), used(y))), labelled(stored)
    )
    assert private.spent > 7.9


def test_real_labels_that_a_metric_checks():
    def measured(module, inputs, labels):
        binary_accuracy((logits := module(inputs))[:, 0], labels)
        return binary(logits, labels)

    private = DPSGD(8.0)
    trainer(max_epochs=1, callbacks=[private]).fit(stepping(measured), labelled(lambda y: (y > 0).float()))
    assert private.spent > 7.9


def test_a_step_that_fails_on_one_record_is_refused_only_if_such_a_batch_may_come():
    squeezing = stepping(lambda m, x, y: cross_entropy(m(x), y.squeeze()))
    small = labelled(lambda y: y[:, None])
    refused(squeezing, "any batch size", small)
    trainer(max_epochs=1, callbacks=[DPSGD(8.0)]).fit(squeezing, loader(small.dataset, 32))


def test_compiled_and_lazy_modules():
    refused(torch.compile(Net(), backend="eager"), "torch.compile")
    refused(Net(nn.LazyLinear(3)), "lazy")


def test_made_up_losses_reach_no_logger(tmp_path):
    def logging(module, inputs, labels):
        module.logger.log_metrics({"own": len(Path(module.logger.log_dir).parts)})
        return cross_entropy(module(inputs), labels)

    trainer(max_steps=2, callbacks=[DPSGD(8.0)], logger=CSVLogger(tmp_path)).fit(stepping(logging), loader())
    rows = csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    assert sum(bool(row["own"]) for row in rows) == 2


def binary(logits, labels, **options):
    return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float(), **options)


def ranked(logits, labels):
    margins = logits[labels == 0, 0] - logits[labels == 1, 0].min() if (labels == 0).any() else logits[:1, 0] * 0
    return binary(logits, labels) + nn.functional.softplus(margins).mean()


def scaled_by_the_batch(module, inputs, labels):
    binary_accuracy(inputs[:, 0], labels)
    return binary(module(inputs / inputs.abs().max()), labels)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: binary(m(x), y, pos_weight=(y == 0).sum() / (y > 0).sum()),
        lambda m, x, y: binary(m(x), y, pos_weight=(y == 0).sum() / (y == 1).sum().clamp(min=1)),
        lambda m, x, y: ranked(m(x), y),
        scaled_by_the_batch,
    ],
)
def test_no_reading_of_the_labels_lets_records_interact(loss, dtype):
    refused(stepping(loss), "DPSGD", labelled(lambda y: (y > 0).to(dtype)))


def test_real_labels_in_records_of_a_custom_class_do_not_hide_class_weights():
    records = [SimpleNamespace(inputs=inputs, label=float(label)) for inputs, label in points()]
    train = loader(records, collate_fn=lambda some: data.default_collate([(r.inputs, r.label) for r in some]))
    refused(
        stepping(lambda m, x, y: cross_entropy(m(x), y.long(), weight=torch.tensor([1.0, 1, 5]))),
        "class weights",
        train,
    )


def test_an_empty_batch_is_filled_with_a_record_that_the_step_accepts():
    features = points().tensors[0]
    module = stepping(lambda m, x, scales: -torch.distributions.Normal(m(x), scales).log_prob(x[:, :3]).mean())
    private = DPSGD(8.0, insecure_seed=0)
    trainer(max_epochs=1, callbacks=[private]).fit(module, loader(data.TensorDataset(features, torch.ones(64, 3)), 1))
    assert private.spent > 7.9


def test_a_weight_for_each_record_is_accepted():
    records = [(inputs, label, 0.5 + float(label)) for inputs, label in points()]
    module, private = stepping(lambda m, x, y, w: (w * cross_entropy(m(x), y, reduction="none")).mean()), DPSGD(8.0)
    trainer(max_epochs=1, callbacks=[private]).fit(module, loader(records))
    assert private.spent > 7.9


def test_a_model_that_comes_to_ignore_its_input_finishes_its_run():
    class Dying(Net):
        def on_train_epoch_end(self):
            self.network[0].bias.data.fill_(-1000)

    private = DPSGD(8.0)
    trainer(max_epochs=2, callbacks=[private]).fit(Dying(), loader())
    assert private.spent > 7.9
