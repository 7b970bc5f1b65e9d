"""Networks by name, for any image shape."""

import difflib
import math
from collections.abc import Sequence

import torch
from torch import nn

from lightning_wgt.errors import UsageError


def small_cnn(image_shape: Sequence[int], num_classes: int, width: int = 16) -> nn.Module:
    """About 35,000 parameters at 28×28, with one more stage each time the side doubles.

    GroupNorm keeps the images of a batch independent of each other and of the other sites' label mix.
    """

    convolution, pooling = (nn.Conv3d, nn.MaxPool3d) if len(image_shape) == 4 else (nn.Conv2d, nn.MaxPool2d)

    def stage(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
        return [convolution(inputs, outputs, kernel, stride, kernel // 2), nn.GroupNorm(4, outputs), nn.ReLU()]

    width //= len(image_shape) - 2  # A volume's kernels have three times the weights.
    layers = [*stage(image_shape[0], width, 5, 2), *stage(width, 2 * width, 3, 1), pooling(2, ceil_mode=True)]
    layers += stage(2 * width, 4 * width, 3, 2)
    sides = [-(-side // 8) for side in image_shape[1:]]
    while max(sides) > 4:
        layers += stage(4 * width, 4 * width, 3, 2)
        sides = [-(-side // 2) for side in sides]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * width * math.prod(sides), num_classes))


def lenet(image_shape: Sequence[int], num_classes: int) -> nn.Module:
    """The sigmoid network on which gradient inversion is usually shown, with its wide uniform start."""
    layers: list[nn.Module] = []
    for inputs, stride in ((image_shape[0], 2), (12, 2), (12, 1)):
        layers += [nn.Conv2d(inputs, 12, 5, stride, 2), nn.Sigmoid()]
    height, width = (-(-side // 4) for side in image_shape[1:])
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12 * height * width, num_classes))
    for parameter in network.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    return network


class _GreyToColour(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images.expand(-1, 3, -1, -1))


_OWN = {"cnn": small_cnn, "lenet": lenet}


def find_library(name: str) -> str:
    """Who has the network `name`: this package, torchvision or timm. A `timm/` prefix picks timm's."""
    if name in _OWN:
        return "own"
    import timm
    import torchvision

    in_torchvision = torchvision.models.list_models(torchvision.models)
    if name in in_torchvision:
        return "torchvision"
    if timm.is_model(name.removeprefix("timm/")):
        return "timm"
    close = difflib.get_close_matches(name, [*_OWN, *in_torchvision, *timm.list_models()], 3)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise UsageError(f"There is no model called {name!r}. Use cnn, lenet, or a torchvision or timm name.{hint}")


def use_group_norm(network: nn.Module) -> None:
    for name, layer in network.named_children():
        if isinstance(layer, nn.BatchNorm2d):
            norm = nn.GroupNorm(math.gcd(32, max(layer.num_features // 2, 1), layer.num_features), layer.num_features)
            # timm's BatchNormAct2d holds its activation.
            setattr(network, name, nn.Sequential(norm, *layer.children()) if list(layer.children()) else norm)
        else:
            use_group_norm(layer)


def build_network(name: str, image_shape: Sequence[int], num_classes: int) -> nn.Module:
    """A freshly initialised network that maps images of `image_shape` to `num_classes` logits."""
    library = find_library(name)
    if len(image_shape) == 4 and name != "cnn":
        raise UsageError(f"The model {name!r} takes flat images, and these are volumes. Use cnn, or your own module.")
    if library == "own":
        return _OWN[name](image_shape, num_classes)
    if library == "timm":
        import timm

        network = timm.create_model(name.removeprefix("timm/"), in_chans=image_shape[0], num_classes=num_classes)
    else:
        import torchvision

        plain = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
        network = torchvision.models.get_model(name, num_classes=num_classes, **plain)
        network = _GreyToColour(network) if image_shape[0] == 1 else network
    try:
        with torch.no_grad():
            network.eval()(torch.zeros(1, *image_shape))
    except (RuntimeError, AssertionError) as error:
        raise UsageError(
            f"The model {name!r} cannot take images of shape {tuple(image_shape)}: {error} Set size= (--size) to suit "
            "it."
        ) from error
    return network.train()
