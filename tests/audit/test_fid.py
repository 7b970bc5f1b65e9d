import http.server
import pickle
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from safetensors.torch import save_file
from scipy.linalg import sqrtm
from support import bars, on_ranks, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch_fidelity import feature_extractor_inceptionv3 as inception

from lightning_wgt import ImageDataModule, Notice, PEDataModule, UsageError
from lightning_wgt.audit import fid
from lightning_wgt.audit.fid import Reference
from lightning_wgt.callbacks import FID
from lightning_wgt.models import Classifier
from lightning_wgt.synthesis.spaces.networks import DEFAULT_NETWORKS

CPU = torch.device("cpu")


class Rows(nn.Module):
    def forward(self, images):
        return images.mean(dim=(1, 3))


def distance(real, synthetic):
    return Reference(fid.load_features(Rows()), real, CPU).distance(synthetic)


def test_the_value_is_the_frechet_distance():
    real, synthetic = torch.rand(600, 1, 6, 2), torch.rand(700, 3, 6, 2) ** 2
    first, second = (images.mean(dim=(1, 3)).double().numpy() for images in (real, synthetic))
    covariances = np.cov(first.T), np.cov(second.T)
    expected = ((first.mean(0) - second.mean(0)) ** 2).sum() + np.trace(
        sum(covariances) - 2 * sqrtm(covariances[0] @ covariances[1])
    )
    assert distance(real, synthetic).value == pytest.approx(expected, rel=1e-5)
    assert distance(real, real).value == 0


def test_few_images_get_a_warning_their_count_and_kid():
    with pytest.warns(Notice, match="only 10 images"):
        found = distance(torch.rand(10, 1, 40, 1), torch.rand(10, 1, 40, 1))
    assert (found.real_images, found.synthetic_images) == (10, 10)
    assert abs(found.kid) < 0.1 < found.value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: 2 * x - 1, r"\[0, 1\]"),
        (lambda x: 255 * x, r"\[0, 1\]"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x[:1], "two or more"),
    ],
)
def test_bad_images_are_refused(change, message):
    with pytest.raises(UsageError, match=message):
        distance(torch.rand(9, 1, 4, 4), change(torch.rand(9, 1, 4, 4)))


@pytest.fixture
def inception_weights(tmp_path, monkeypatch):
    """Random weights of the real class, and an empty torch cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    with monkeypatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *args, **kwargs: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *args: None)
        torch.save(inception.FeatureExtractorInceptionV3("random", ["2048"]).state_dict(), tmp_path / "inception.pth")
    return tmp_path / "inception.pth"


@pytest.mark.slow
def test_inception_from_a_file_or_a_download(inception_weights, monkeypatch):
    images = torch.rand(1, 1, 28, 28)
    local = fid.load_features("auto", inception_weights)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=inception_weights.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv(fid.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}/inception.pth")
        downloaded = fid.load_features()
    assert local.name == downloaded.name == "inception"
    assert local(images, CPU).shape == (1, 2048)
    assert local(images, CPU).equal(downloaded(images, CPU))


@pytest.mark.slow
def test_inception_s_input_is_resized_as_in_the_standard_fid(inception_weights):
    def first_input(network, images):
        def stop(_, inputs):
            raise StopIteration(inputs[0])

        next(layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)).register_forward_pre_hook(stop)
        with pytest.raises(StopIteration) as stopped:
            network(images)
        return stopped.value.value

    pixels = torch.randint(256, (1, 3, 400, 32), dtype=torch.uint8)
    standard = inception.FeatureExtractorInceptionV3("standard", ["2048"], inception_weights)
    own = fid.load_features("inception", inception_weights).network
    torch.testing.assert_close(first_input(own, pixels / 255), first_input(standard, pixels))


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("name", ["inception", "resnet18"])
def test_a_weights_file_is_never_unpickled(tmp_path, name):
    (tmp_path / "weights.pth").write_bytes(pickle.dumps(Touching(), protocol=2))
    with pytest.raises(UsageError, match="does not hold the weights"):
        fid.load_features(name, tmp_path / "weights.pth")
    assert not Path("unpickled").exists()


def test_timm_weights_from_a_file(tmp_path):
    save_file(timm.create_model("resnet18").state_dict(), tmp_path / "resnet.safetensors")
    assert fid.load_features("resnet18", tmp_path / "resnet.safetensors")(torch.rand(2, 1, 9, 9), CPU).shape == (
        2,
        512,
    )


@pytest.mark.slow
def test_without_inception_a_timm_model_is_used_and_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    try:
        fid.load_features(fid.FALLBACKS[0])
    except fid.WeightsUnavailableError:
        pytest.skip("timm's ResNet-18 cannot be had")
    with pytest.warns(Notice, match="FID uses resnet18"):
        assert fid.load_features().name == "resnet18"


def test_a_network_that_made_the_release_does_not_judge_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(fid, "_timm", lambda name, _: fid.Features(name, Rows()))
    with pytest.warns(Notice, match="FID uses resnet50"):
        fid.load_features(makers=DEFAULT_NETWORKS)
    with pytest.raises(UsageError, match="cannot judge"):
        fid.load_features("timm/resnet18", makers=DEFAULT_NETWORKS)


@pytest.mark.slow
def test_the_callback_logs_the_release_and_its_rounds_with_pictures(tmp_path):
    loggers = [CSVLogger(tmp_path / "csv"), TensorBoardLogger(tmp_path / "board")]
    fitting = trainer(max_steps=1, logger=loggers, callbacks=[FID(Rows())])
    fitting.fit(Classifier(), PEDataModule(bars((300, 300)), 8.0, insecure_seed=0))
    events = EventAccumulator(loggers[1].log_dir).Reload()
    by_round = [event.value for event in events.Scalars("fid_by_round/rows")]
    assert by_round[0] > 10 * max(by_round[-1], float(fitting.callback_metrics["fid/rows"]))
    assert set(events.Tags()["images"]) == {"PRIVATE/real_above_training", "synthetic", "round"}
    assert "kid/rows" in Path(loggers[0].log_dir, "metrics.csv").read_text()
    assert len(list(Path(loggers[0].log_dir).glob("round-*.png"))) == len(by_round)


def fit_with_fid(rank):
    callback = FID(Rows())
    trainer(strategy="wgt", devices=2, max_steps=2, callbacks=[callback]).fit(
        Classifier(), ImageDataModule(bars((300, 300)))
    )
    return callback.result


@pytest.mark.slow
def test_it_completes_on_one_rank_of_two():
    first, second = on_ranks(2, fit_with_fid)
    assert 0 < first["value"] < 0.1
    assert second is None
