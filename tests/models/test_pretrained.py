"""A `Classifier` on a pretrained backbone, under each way of training."""

import hashlib
import os
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import timm
import torch
from dpsgd.sums import clipped_sum, trained, with_notices
from lightning.pytorch.callbacks import EMAWeightAveraging
from safetensors.torch import load_file
from support import Net, accuracy, bars, first_always, flat, on_ranks, trainer, weights_of

from lightning_wgt import ImageDataModule, Notice, PEDataModule, UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.cli.main import main
from lightning_wgt.dpsgd.module_setup import pretrained_in
from lightning_wgt.models import Classifier, feature_cache
from lightning_wgt.models.backbone import Backbone
from lightning_wgt.synthesis.spaces.networks import PublicNetwork

SHAPE = {"num_classes": 2, "image_shape": (1, 12, 12)}


@pytest.fixture(autouse=True)
def _nothing_remembered():
    feature_cache.remembered.clear()


def data(counts=(100, 100), **options):
    return ImageDataModule(bars(counts), 50, val_fraction=0, test_fraction=0, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
@pytest.mark.parametrize("tune", ["head", "adapters", "all"])
def test_a_private_step_changes_what_tune_names_and_nothing_else(tmp_path, name, tune):
    file = weights_of(name, tmp_path)
    model, private = Classifier(name, pretrained=file, tune=tune, schedule="constant", **SHAPE), DPSGD(8.0)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    stored = load_file(file)
    first = next(key for key, value in stored.items() if value.ndim == 4)
    assert torch.equal(before[f"network.backbone.network.{first}"], stored[first])
    _, notices = with_notices(trainer(max_steps=2, callbacks=[private]).fit, model, data((6, 6)))
    changed = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    in_backbone = {key for key in changed if "backbone" in key}
    assert "network.head.linear.weight" in changed
    assert {"adapter" in key for key in in_backbone} == {"head": set(), "adapters": {True}, "all": {False}}[tune]
    assert not any("running_" in key for key in changed)
    assert "in a loop" not in notices
    assert f"{name} (SHA-256 {hashlib.sha256(Path(file).read_bytes()).hexdigest()})" in private.statement


SMALL = {
    "eva02_tiny_patch14_224": {"embed_dim": 24, "depth": 2},
    "beit_base_patch16_224": {"embed_dim": 24, "depth": 2, "img_size": 224, "patch_size": 56},
    "swinv2_tiny_window8_256": {"embed_dim": 6, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)},
    "hiera_tiny_224": {"embed_dim": 8, "stages": (1, 1, 1, 1)},
}


@pytest.fixture
def _small_models(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options, **SMALL.get(name, {})))


@pytest.mark.usefixtures("_small_models")
@pytest.mark.parametrize("name", SMALL)
def test_every_adapter_gets_a_gradient_also_where_the_model_only_reads_the_weight(tmp_path, name):
    model = Classifier(name, pretrained=weights_of(name, tmp_path), tune="adapters", **SHAPE)
    for key, parameter in model.named_parameters():
        if parameter.requires_grad or "norm" in key:  # SwinV2's norms start at zero, and so do the head and adapters.
            torch.nn.init.normal_(parameter, std=0.3)
    module, records = Net(model.network), [(image, 1) for image in torch.rand(2, 1, 12, 12)]
    model.network.head.centre.data += 0.01
    found, notices = with_notices(clipped_sum, module, records, 1e6)
    assert "in a loop" not in notices
    assert all(part.any() for part in found.split([parameter.numel() for parameter in trained(module)]))


@pytest.mark.usefixtures("_small_models")
def test_weights_from_when_an_adapter_had_no_effect_give_the_outputs_that_they_gave():
    first, second = (Backbone("eva02_tiny_patch14_224", False, (1, 12, 12), "adapters") for _ in range(2))
    images = torch.rand(2, 1, 12, 12)
    without = first(images)
    torch.nn.init.normal_(first.network.blocks[1].attn.qkv.adapter[1].weight)
    assert not torch.allclose(first(images), without, atol=1e-3)
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(images), first(images))
    second.load_state_dict({key: value for key, value in first.state_dict().items() if "uses_adapter" not in key})
    assert torch.equal(second(images), without)


def test_adapters_are_refused_where_no_layer_takes_one(tmp_path):
    with pytest.raises(UsageError, match="no plain layer"):
        Backbone("nf_resnet26", weights_of("nf_resnet26", tmp_path), (1, 12, 12), "adapters")


def test_a_network_gets_a_side_that_it_can_take_or_is_refused(monkeypatch):
    assert Backbone("dla46_c", False, (1, 12, 12), "head").side == 128
    monkeypatch.setattr(timm.models.ResNet, "forward_head", lambda *_: torch._assert(False, ""))
    with pytest.raises(UsageError, match="test_resnet cannot serve as a pretrained backbone"):
        Backbone("test_resnet", False, (1, 12, 12), "head")


@pytest.mark.slow
@pytest.mark.parametrize("callbacks", [list, lambda: [DPSGD(8.0)]])
def test_a_frozen_backbone_sees_each_image_once_and_the_head_learns(tmp_path, monkeypatch, callbacks):
    seen, prepare = [], Backbone.prepared
    monkeypatch.setattr(Backbone, "prepared", lambda *args: seen.append(len(args[1])) or prepare(*args))
    model = Classifier("test_resnet", pretrained=weights_of("test_resnet", tmp_path))
    trainer(max_epochs=25, callbacks=callbacks()).fit(model, data())
    assert 200 <= sum(seen) <= 203, "beside the real images, a few made-up ones find the last layer"
    assert accuracy(model, bars(seed=1)) > 0.9


def test_remembered_features_follow_the_weights_and_equal_fresh_ones(tmp_path):
    backbone, images = (
        Backbone("test_vit", weights_of("test_vit", tmp_path), (3, 20, 30), "head"),
        torch.rand(4, 3, 20, 30),
    )
    for _ in range(2):
        expected = backbone.embed(images)
        torch.testing.assert_close(backbone(images[1:3]), expected[1:3])
        torch.testing.assert_close(torch.vmap(backbone)(images.view(2, 2, 3, 20, 30)).flatten(0, 1), expected)
        backbone.network.patch_embed.proj.weight.data[3, 1, 2, 2] += 1


@pytest.mark.slow
def test_a_checkpoint_loads_without_the_file_that_it_started_from(tmp_path):
    file = Path(weights_of("test_vit", tmp_path))
    model, fitting = Classifier("test_vit", pretrained=file), trainer(max_steps=2, callbacks=[DPSGD(8.0)])
    fitting.fit(model, data())
    fitting.save_checkpoint("saved.ckpt")
    file.unlink()
    loaded, images = Classifier.load_from_checkpoint("saved.ckpt", weights_only=True), torch.rand(3, 1, 12, 12)
    torch.testing.assert_close(loaded.eval()(images), model.eval()(images))
    assert pretrained_in(loaded) == pretrained_in(model) != []


def fit_sites(rank, file, strategy, partition):
    model, private = Classifier("test_resnet", pretrained=file), DPSGD(8.0, ledger_dir=Path(file).parent / "ledgers")
    fitting = trainer(strategy=strategy, devices=2, max_steps=40, callbacks=[private], log_every_n_steps=1)
    fitting.fit(model, data((200, 200), partition=partition))
    sent = float(fitting.callback_metrics.get("wgt/bytes_sent", 0))
    return (
        flat(model),
        accuracy(model, bars(seed=1)),
        private.spent,
        sent / 40 / model.network.head.linear.weight.nbytes,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "partition"), first_always(("wgt", "sorted"), ("ddp", None)))
def test_ranks_share_one_head_and_only_its_weights_travel(tmp_path, strategy, partition):
    first, second = on_ranks(2, fit_sites, weights_of("test_resnet", tmp_path), strategy, partition)
    assert np.array_equal(first[0], second[0])
    for _, right, spent, copies_in_a_step in (first, second):
        assert (right > 0.9, spent) == (True, pytest.approx(8, abs=0.05))
        assert (1 <= copies_in_a_step < 1.1) == (strategy == "wgt")


@pytest.mark.slow
def test_it_trains_on_a_release(tmp_path):
    model = Classifier("test_resnet", pretrained=weights_of("test_resnet", tmp_path))
    trainer(max_epochs=25).fit(model, PEDataModule(bars((300, 300)), 8.0, method={"images": 200}, insecure_seed=0))
    assert accuracy(model, bars(seed=1)) > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pretrained": "missing.safetensors"}, "is neither"),
        ({"pretrained": True, "tune": "some"}, "tune must be"),
        ({"pretrained": True, "architecture": "lenet"}, "name of a timm model"),
        ({"pretrained": "test_vit.safetensors", "architecture": "test_resnet"}, "does not hold the weights"),
    ],
)
def test_mistakes_are_named(options, message):
    weights_of("test_vit", ".")
    with pytest.raises(UsageError, match=message):
        Classifier(**options, **SHAPE)


@pytest.mark.slow
def test_offline_the_message_names_the_file_to_carry_over(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert main(["compare", "--pretrained", "--epsilon", "1", "--out", "out"]) == 2
    assert "model.safetensors of timm/vit_small_patch14_dinov2.lvd142m" in capsys.readouterr().err
    assert not list(Path().rglob("*.jsonl"))


def test_a_head_that_was_trained_before_is_named_in_the_statement(tmp_path):
    model, private = Classifier("test_resnet", pretrained=weights_of("test_resnet", tmp_path)), DPSGD(8.0)
    trainer(max_steps=2).fit(model, data((6, 6)))
    with pytest.warns(Notice, match="trained before"):
        trainer(max_steps=1, callbacks=[private]).fit(model, data((6, 6)))
    assert "does not cover the earlier training" in private.statement


def fit_in_forked_ranks(_, file):
    private = DPSGD(8.0)
    fitting = trainer(strategy="wgt_fork", devices=2, max_steps=2, callbacks=[private])
    os.environ.pop("LOCAL_RANK")
    fitting.fit(Classifier("test_resnet", pretrained=file), data((20, 20)))
    return private.statement


@pytest.mark.slow
def test_the_parent_of_forked_ranks_names_the_backbone(tmp_path):
    assert "test_resnet (SHA-256 " in on_ranks(1, fit_in_forked_ranks, weights_of("test_resnet", tmp_path))[0]


@pytest.mark.slow
def test_weight_averaging_keeps_the_model_s_dimensions():
    model = Classifier()
    trainer(max_steps=12, callbacks=[DPSGD(8.0), EMAWeightAveraging(decay=0.9)]).fit(model, data((6, 6)))
    assert model.state_dict()["dimensions"].tolist() == [2, 1, 12, 12]


def test_a_deep_transformer_also_describes_the_middle_of_the_image(tmp_path):
    backbone = Backbone("test_vit", weights_of("test_vit", tmp_path), (1, 12, 12), "head")
    image = torch.rand(1, 1, 112, 112)
    _, maps = backbone.network.forward_intermediates(backbone.prepared(image, 112), norm=True)
    middle = sum(torch.nn.functional.normalize(values[..., 1:6, 1:6].mean(dim=(2, 3))) for values in maps[3:])
    torch.testing.assert_close(backbone(image)[:, -64:], torch.nn.functional.normalize(middle))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_release_and_a_backbone_share_one_pass_of_each_image(name, tmp_path):
    file, images, seen = weights_of(name, tmp_path), torch.rand(21, 1, 12, 12), []
    public = PublicNetwork(f"{name}={file}", (1, 12, 12), torch.device("cpu"))
    backbone = Backbone(name, file, (1, 12, 12), "head")
    expected, fresh = backbone.embed(images), public(images[1:])
    feature_cache.remembered.clear()
    backbone(images[:3])  # These were rounded as a batch of three is, which no vote may rest on.
    for own in (public, backbone):
        next(own.network.children()).register_forward_hook(lambda _, __, output: seen.append(len(output)))
    assert public(images)[1:].equal(fresh)
    torch.testing.assert_close(backbone(images), expected)
    public(images)
    assert seen == [16, 16]


def test_images_that_differ_in_one_sign_or_in_their_order_of_pixels_are_told_apart():
    images = torch.rand(1, 1, 4, 4).repeat(4, 1, 1, 1)
    images[1, 0, 0, 0] *= -1
    images[2, 0, 0, :2] *= -1
    images[3] = images[3].flip(2)
    assert len(feature_cache._fingerprints(images).unique()) == 12


def test_features_of_weights_that_changed_while_they_were_read_once_are_not_remembered(tmp_path):
    backbone, images = Backbone("test_vit", weights_of("test_vit", tmp_path), (1, 9, 9), "head"), torch.rand(2, 1, 9, 9)
    weight, expected = backbone.network.patch_embed.proj.weight.data, backbone.embed(images)
    saved = weight.clone()
    with feature_cache.weights_read_once():
        backbone(images[:1])
        weight[0] += 1
        assert not torch.allclose(backbone(images[1:]), expected[1:], atol=1e-4)
    weight.copy_(saved)
    torch.testing.assert_close(backbone(images), expected)
