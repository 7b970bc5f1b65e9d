import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d

from lightning_wgt import synthesize
from lightning_wgt.data.images import ImageSet
from lightning_wgt.synthesis.guided.textures import Textures
from lightning_wgt.synthesis.spaces.bands import Bands


def waves(down, across, side=32):
    rows, columns = torch.meshgrid(*[torch.arange(side)] * 2, indexing="ij")
    return 0.5 + 0.2 * (2 * torch.pi * (down * rows + across * columns)).cos()[None, None]


@pytest.mark.parametrize(("band", "frequency"), [(0, (0, 0.42)), (6, (0.21, 0)), (5, (0.15, 0.15)), (8, (0, 0.105))])
def test_a_wave_has_its_whole_amplitude_in_its_own_band(band, frequency):
    bands = Bands((1, 32, 32), cells=1)
    strengths = bands(waves(*frequency))[0, bands.layout_size :].exp()
    assert int(strengths.argmax()) == band
    assert float(strengths.max()) == pytest.approx(0.2 / 2**0.5, rel=0.15)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 20, 33)])
def test_imposing_reaches_new_strengths_and_leaves_present_ones(shape):
    bands, images = Bands(shape, cells=2), 0.3 + 0.4 * torch.rand(20, *shape)
    own = slice(bands.layout_size, None)
    torch.testing.assert_close(bands.impose(images, lambda rows: rows[:, own]), images)
    change = bands(bands.impose(images, lambda rows: rows[:, own] + 0.4)) - bands(images)
    assert float(change[:, own].mean()) == pytest.approx(0.4, abs=0.05)


@pytest.mark.slow
def test_a_class_that_has_either_of_two_textures_gets_both_apart(monkeypatch):
    """A Gaussian with the same covariance has some of each texture in every image."""
    noise = np.random.default_rng(0).normal(size=(2, 1500, 1, 16, 16))
    pixels = 0.5 + 0.3 * np.concatenate(
        [gaussian_filter1d(part, 2, axis) for part, axis in zip(noise, (2, 3), strict=True)]
    )
    private = ImageSet(pixels.clip(0, 1).astype("f4"), np.zeros(3000), ["streaks"])

    def imbalance():
        images = synthesize(private, 10.0, labelled=False, population=1, images=300, insecure_seed=0).take(range(300))
        down, across = (images.diff(dim=axis).square().mean(dim=(1, 2, 3)) for axis in (2, 3))
        return float((down / across).log().abs().mean())

    matched = imbalance()
    monkeypatch.setattr(Textures, "__call__", lambda textures, images, label: images)
    assert matched > 3 * imbalance()


def test_a_large_image_is_changed_at_its_own_size():
    bands, images = Bands((1, 170, 170), cells=1), waves(0, 0.03, 170)
    stronger = bands.impose(images, lambda rows: rows[:, bands.layout_size :] + 0.4)
    assert stronger.shape == images.shape
    assert float(stronger.std() / images.std()) == pytest.approx(np.exp(0.4), rel=0.15)
