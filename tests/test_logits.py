"""Finding the logits of a user's module."""

import pytest
import torch
from support import Net
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss

from lightning_wgt import UsageError
from lightning_wgt.logits import Logits, weighs_classes

BATCH = {"image": torch.rand(3, 4), "label": torch.tensor([0, 1, 2]), "age": torch.rand(3), "file": ["a", "b", "c"]}


def module_with(forward=None, step=None):
    methods = {"forward": forward or nn.Module.forward, "training_step": step or (lambda self, batch: None)}
    return type("Own", (Net,), methods)()


@pytest.mark.parametrize(
    "code",
    [
        {},
        {"forward": lambda self, batch: {"logits": self.network(batch["image"])}},
        {"forward": lambda self, *, image: (self.network(image), "more")},
        {"forward": lambda self, x: self.network(x).softmax(dim=1)},
        {
            "forward": lambda self, x: self.network(x / 2),
            "step": lambda self, batch: nll_loss(self(2 * batch["image"]).log_softmax(dim=1), batch["label"]),
        },
        {
            "forward": lambda self, x: self.network(x),
            "step": lambda self, batch: cross_entropy(self(batch["image"] + (torch.rand(()) < 0.01)), batch["label"]),
        },
    ],
)
def test_they_are_those_that_the_module_is_trained_on(code):
    module, images = module_with(**code), torch.rand(5, 4)
    found = Logits(module, BATCH)
    torch.testing.assert_close(found(images).softmax(dim=1), module.network(images).softmax(dim=1))
    assert dict(found.named_parameters()).keys() == dict(module.named_parameters()).keys()


def test_a_module_that_reads_another_field_is_refused():
    def forward(self, batch):
        return self.network(batch["image"]) + batch["age"][:, None] * torch.arange(3)

    with pytest.raises(UsageError, match="other than the image"):
        Logits(module_with(forward), BATCH)


@pytest.mark.parametrize("weight", [None, torch.ones(3)])
def test_class_weights_are_noticed(weight):
    module = module_with(step=lambda self, batch: cross_entropy(self.network(batch["image"]), batch["label"], weight))
    assert weighs_classes(module, BATCH) == (weight is not None)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_final_sigmoid_is_undone_whatever_the_loss(outputs):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, outputs), torch.nn.Sigmoid())
    images = torch.rand(4, 1, 4, 4)
    found = Logits(network, (images, torch.zeros(4)))(images)
    torch.testing.assert_close(found[:, -outputs:], network[:2](images), atol=1e-4, rtol=0)
