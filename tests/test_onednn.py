import pytest
import torch
from torch import nn

from lightning_wgt.models.backbone import Backbone
from lightning_wgt.onednn import ProductsByOneDNN


@pytest.mark.parametrize("bias", [True, False])
def test_values_and_first_and_second_gradients_are_torch_s(bias):
    network = nn.Sequential(nn.Linear(200, 300, bias=bias), nn.Tanh(), nn.Linear(300, 100, bias=bias))
    inputs, offsets = torch.rand(2, 100, 200, requires_grad=True), torch.rand(200, 300)

    def results():
        outputs = network(inputs)
        (slope,) = torch.autograd.grad(outputs.square().mean(), network[0].weight, create_graph=True)
        whole = torch.addmm(offsets, inputs.flatten(0, 1), network[0].weight.T)
        return outputs, slope, whole, *torch.autograd.grad(slope.norm(), inputs)

    with ProductsByOneDNN():
        found = results()
    torch.testing.assert_close(found, results())


def test_a_frozen_backbone_s_features_are_computed_by_it():
    backbone, images = Backbone("test_vit", False, (1, 64, 64), "head"), torch.rand(16, 1, 64, 64)
    with torch.profiler.profile() as profile:
        features = backbone(images)
    torch.testing.assert_close(features, backbone.embed(images))
    is_used = any("mkldnn::_linear" in event.key for event in profile.key_averages())
    assert is_used == torch.backends.mkl.is_available()
