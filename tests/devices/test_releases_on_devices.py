"""Releases, their audits and predictions on a device, beside those on the CPU."""

import csv
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from devices import stand_in
from devices.targets import on_each_device, on_one_stand_in_and_cuda, on_the_cpu
from safetensors.torch import save_file
from support import bars, weights_of, write_folders
from torch import nn

from lightning_wgt import ImageDataModule, PEDataModule, UsageError, WGTStrategy, synthesize
from lightning_wgt.callbacks import FID, Leakage
from lightning_wgt.cli.main import main
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.objections import with_patients
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.publishing.model_folder import WEIGHTS, Description
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.queries import ErrorVotes, FamilyVotes, GuidedVotes, LogDistances, SecondMoments, Votes
from lightning_wgt.synthesis.spaces.embedders import build_embedder


def release_and_audit(target):
    warnings.filterwarnings("error", "Leakage leaves out.*failed")
    networks = [f"{name}={weights_of(name, '.')}" for name in ("test_resnet", "test_vit")]
    method = {"population": 2, "steps": 2, "rounds": 2, "images": 12}
    data = PEDataModule(
        bars((12, 12)), 50.0, pretrained=networks, method=method, insecure_seed=0, cache_dir=f"cache of {target}"
    )
    torch.manual_seed(0)
    fid = FID(nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(2)), rounds=False)
    leakage = Leakage(0, 0.2, max_images=2, reference_models=0)
    target.trainer(max_steps=2, callbacks=[fid, leakage]).fit(Classifier("lenet", optimizer="sgd"), data)
    assert "in_features" in leakage.results["release"]
    return data.release.take(range(len(data.release))).numpy(), fid.result["value"]


@pytest.mark.slow
@on_each_device
def test_a_release_with_public_networks_and_its_fid_are_the_cpu_s(target):
    (images, fid), (expected, expected_fid) = target.run(release_and_audit), on_the_cpu(release_and_audit)
    assert np.abs(images - expected).mean() < 0.03  # The networks run in 16 bits where the hardware has them.
    assert fid == pytest.approx(expected_fid, rel=0.2)


def attack(target, rank):
    warnings.filterwarnings("error", "Leakage leaves out.*failed")
    torch.manual_seed(0)
    leakage = Leakage(1, 1.0, reference_models=2, membership_images=24)
    fid = FID(nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(2)))
    options = {"devices": 2, "strategy": WGTStrategy(), "max_steps": 3, "callbacks": [fid, leakage]}
    target.trainer(**options).fit(Classifier("lenet", optimizer="sgd"), ImageDataModule(bars((40, 40)), 2))
    return leakage.results | {"fid": fid.result}


@pytest.mark.slow
@on_each_device
@pytest.mark.exhaustive
def test_fid_and_leakage_on_two_ranks_find_what_they_do_on_the_cpu(target):
    found, expected = target.on_ranks(2, attack)[0], on_the_cpu(attack, ranks=2)[0]
    assert found["fid"]["value"] == pytest.approx(expected["fid"]["value"], rel=1e-3)
    assert found["membership"]["auc"] == pytest.approx(expected["membership"]["auc"], abs=0.02)
    assert found["inversion"]["gradient_cosine"] == pytest.approx(expected["inversion"]["gradient_cosine"], abs=1e-3)
    assert all(found["inversion"][name]["psnr"] > 0 for name in ("dlg", "soft_dlg", "scale_free"))


def switches():
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


def embed_under_tf32(target):
    torch.backends.cudnn.allow_tf32 = stand_in.state.tf32 = True
    network = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3), nn.InstanceNorm2d(64), nn.Conv2d(64, 8, 3))
    images = torch.rand(6, 3, 16, 16)
    with torch.no_grad():
        expected = network(images).flatten(1)
    torch.set_float32_matmul_precision("high")
    seen = set()  # torch.compile reads these older switches too.
    network.register_forward_hook(lambda *_: seen.update(switches()))
    embedder = build_embedder(network, images.shape[1:], target.device)
    torch.testing.assert_close(embedder(images), expected, atol=1e-4, rtol=0)
    assert (seen, switches()) == ({False}, (True, True))


@on_one_stand_in_and_cuda
def test_tf32_neither_refuses_a_sound_embedder_nor_changes_its_features(target):
    target.run(embed_under_tf32)


def predictions(target):
    torch.manual_seed(0)
    folder, used = Path(f"model for {target}"), set()
    folder.mkdir()
    save_file(Classifier(num_classes=2, image_shape=(1, 12, 12), group_norm=True).state_dict(), folder / WEIGHTS)
    Description(["a", "b"], [1, 12, 12], None, "cnn", False, "head", 1.0, 1e-5, "image", None).write(folder)
    source = write_folders(folder / "scans", bars((3, 3)))
    nn.modules.module.register_module_forward_hook(lambda _, inputs, output: used.add(output.device.type))

    def predict(*flags):
        used.clear()
        status = main(["predict", "--model", str(folder), "--data", str(source), "--out", "out.csv", *flags])
        rows = list(csv.reader(Path("out.csv").read_text().splitlines()))[1:]
        return status, set(used), [[float(chance) for chance in row[2:]] for row in rows]

    return predict(), predict("--device", target.type), predict("--device", "cpu"), predict("--device", "gpu7")


@pytest.mark.slow
@on_each_device
def test_predict_uses_the_accelerator_unless_told_otherwise(target):
    by_default, chosen, on_the_host, mistaken = target.run(predictions)
    assert (by_default[:2], chosen[:2]) == ((0, {target.type}),) * 2
    assert (on_the_host[:2], mistaken[:2]) == ((0, {"cpu"}), (2, set()))
    np.testing.assert_allclose(chosen[2], on_the_host[2], atol=1e-4)


@pytest.mark.parametrize("device", ["gpu7", "cuda:99", "meta"])
def test_a_device_that_cannot_be_used_is_refused_before_anything_is_spent(device):
    with pytest.raises(UsageError, match="Cannot use the device"):
        synthesize(bars(), 1.0, pretrained=True, device=device, cache_dir="cache")
    assert not Path("cache").exists()


def exact_answers(target):
    generator = torch.Generator().manual_seed(0)
    points = [torch.rand(5, 6, generator=generator).repeat(2, 1) for _ in range(2)]  # With twins, votes tie.
    queries = [
        Votes("", points, False),
        FamilyVotes("", [own[:5] for own in points], False, 3, 5),
        GuidedVotes("", points, True, [0.5, 0.5], projection=torch.eye(6)[:, :4]),
        SecondMoments("", points, False, [torch.eye(6)] * 2, counted=True),
        LogDistances("", points, False, 1.0),
        ErrorVotes("", points, True, torch.rand(2, 7, generator=generator), torch.eye(6)[:, :2] / 2),
    ]
    images = ImageSet(torch.rand(200, 1, 2, 3, generator=generator).numpy(), np.arange(200) % 2, ["a", "b"])
    found = []
    for own in (images, with_patients(images, (np.minimum(np.arange(200), 60) // 3).astype("u8"))):
        voters = Voters(own, lambda _: nn.Flatten(), Ledger(Budget(1, 1e-5)), NoiseSource(), device=target.device)
        found += [voters._exact_sums(query) for query in queries]
    return {answer.device.type for answer in found}, torch.cat(found).cpu().numpy()


@on_each_device
def test_votes_are_counted_on_a_device_that_has_64_bits_and_are_the_cpu_s(target):
    places, found = target.run(exact_answers)
    assert places == {target.type if target.float64 else "cpu"}
    np.testing.assert_allclose(found, on_the_cpu(exact_answers)[1], atol=1e-9)
