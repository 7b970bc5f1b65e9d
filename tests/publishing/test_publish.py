"""`publish` after a fit in the user's own Trainer, and what others can do with its folder."""

import copy
import csv
import json
import re
import sys
import textwrap
from contextlib import nullcontext
from pathlib import Path

import lightning as L
import numpy as np
import onnxruntime
import own_modules as own
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import bars, on_ranks, trainer, write_folders
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lightning_wgt as lw
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.cli.main import main
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.own_data import OwnData
from lightning_wgt.models import Classifier
from lightning_wgt.publishing import publish
from lightning_wgt.publishing.preprocessing import preprocessing_of


def fitted(module, data, *callbacks, **options):
    (fitting := trainer(max_steps=4, callbacks=list(callbacks), **options)).fit(module, data)
    return fitting


def private(**options):
    return DPSGD(8, public_size=300, **options)


def predicted(source):
    assert main(["predict", "--model", "model", "--data", str(source), "--out", "predictions.csv"]) == 0
    _, *rows = csv.reader(Path("predictions.csv").read_text().splitlines())
    return np.array([list(map(float, row[2:])) for row in rows])


@pytest.fixture
def without_exports(monkeypatch):
    monkeypatch.setattr(publish, "exported", lambda *_, **__: {})


@pytest.fixture(scope="module")
def release():
    return lw.synthesize(bars(), 8.0, images=64)


@pytest.mark.slow
def test_the_folder_reproduces_the_module_without_its_code_and_holds_nothing_else(monkeypatch):
    module, data = own.ResNet(), own.Folders(own.scans())
    module.register_buffer("seen", torch.zeros(3), persistent=False)
    fitting = fitted(module, data, private())
    module.seen = torch.full((3,), 12345.678)
    lw.publish(fitting, "model")
    files = {file.name: file.read_bytes() for file in Path("model").iterdir()}
    assert files.keys() == {"MODELCARD.md", "model.json", "model.onnx", "model.pt2", "weights.safetensors"}
    for secret in (str(Path.cwd()).encode(), b"own_modules.py", module.seen.numpy().tobytes()):
        assert not any(secret in content for content in files.values())
    about = json.loads(files["model.json"])
    assert (about["classes"], about["epsilon"], about["architecture"]) == (["class0", "class1"], 8, None)
    own.ResNet().load_state_dict(load_file("model/weights.safetensors"))

    Path("new").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((42, 30), Image.BICUBIC).save("new/scan.png")
    wanted = module.eval()(data.test_set.transform(Image.open("new/scan.png"))[None]).softmax(dim=1).detach()
    monkeypatch.setitem(sys.modules, "own_modules", None)
    monkeypatch.setattr(torch.export, "load", None)
    np.testing.assert_allclose(found := predicted("new"), wanted, atol=2e-3)

    example = re.search(r"8-bit picture:\n\n(.*?)\n\n\S", files["MODELCARD.md"].decode(), re.DOTALL)[1]
    exec(
        textwrap.dedent(example).replace("scan.png", "new/scan.png").replace("model.onnx", "model/model.onnx"),
        names := {},
    )
    np.testing.assert_allclose(names["probabilities"], found, atol=1e-5)
    session = onnxruntime.InferenceSession("model/model.onnx")
    assert [session.run(None, {"images": np.zeros((n, 3, 12, 12), "f4")})[0].shape for n in (1, 7)] == [(1, 2), (7, 2)]


class Hooked(L.LightningModule):
    """It has no forward, a single logit, a batch hook, and one more step before its network."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(144, 4), nn.Linear(4, 1)

    def on_after_batch_transfer(self, batch, index):
        return (batch[0] + torch.randn(()) * self.trainer.training).tanh(), batch[1]

    def logit(self, x):
        return self.second(self.first(3 * x.flatten(1))).squeeze()

    def training_step(self, batch, batch_idx):
        return nn.functional.binary_cross_entropy_with_logits(self.logit(batch[0]).view(-1), batch[1].float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.slow
def test_a_release_a_batch_hook_and_a_normalisation_by_hand():
    records = own.tensors(change=lambda images: (images - 0.3) / 0.2)
    lw.publish(fitted(module := Hooked(), lw.PEDataModule(records, 8.0, method={"images": 99})), "model")
    assert "synthetic images alone" in Path("model/MODELCARD.md").read_text()
    images = bars((2, 2), seed=3)
    wanted = module.logit(((images.take(range(4)) - 0.3) / 0.2).tanh()).sigmoid().detach()
    np.testing.assert_allclose(predicted(write_folders("new", images))[:, 1], wanted, atol=1e-4)


def at_a_rank(rank):
    fitting = fitted(
        Classifier(), lw.ImageDataModule(bars(), partition="shuffled"), DPSGD(8), devices=2, strategy="wgt"
    )
    publish.exported = lambda *_, **__: {}
    lw.publish(fitting, f"model{rank}")


@pytest.mark.slow
def test_the_first_of_several_ranks_writes():
    on_ranks(2, at_a_rank)
    assert [folder.name for folder in Path().glob("model*")] == ["model0"]
    assert "for each site" in json.loads(Path("model0/model.json").read_text())["statement"]


def in_forked_ranks(rank, makes_a_release):
    import os

    del os.environ["LOCAL_RANK"]
    data = lw.PEDataModule(bars(), 8.0, method={"images": 99}) if makes_a_release else own.Loaders()
    callbacks = [] if makes_a_release else [private()]
    publish.exported = lambda *_, **__: {}
    lw.publish(fitted(own.Linear(), data, *callbacks, devices=2, strategy="wgt_notebook"), "model")


@pytest.mark.slow
@pytest.mark.parametrize("makes_a_release", [False, True])
def test_a_notebook_publishes_what_its_ranks_have_trained(makes_a_release):
    on_ranks(1, in_forked_ranks, makes_a_release)
    assert json.loads(Path("model/model.json").read_text())["epsilon"] == 8


def with_batch_norm():
    (module := own.Linear()).layer = nn.Sequential(nn.BatchNorm1d(144), nn.Linear(144, 2))
    return module


def trained():
    return fitted(own.Linear(), own.Loaders()).lightning_module


def then(fitting, change):
    change(fitting.lightning_module)
    return fitting


def resumed_on(data):
    fitted(own.Linear(), own.Loaders()).save_checkpoint("plain.ckpt")
    (fitting := trainer(max_steps=6)).fit(own.Linear(), data, ckpt_path="plain.ckpt")
    return fitting


def see_real_images(module):
    module.train()(own.tensors().tensors[0])


NO_GUARANTEE = {
    "no fit": (lambda _: trainer(callbacks=[private()]), "no guarantee"),
    "a plain fit": (lambda _: fitted(own.Linear(), own.Loaders()), "no guarantee"),
    "a known seed": (lambda _: fitted(own.Linear(), own.Loaders(), private(insecure_seed=0)), "insecure_seed"),
    "a release with one": (lambda _: fitted(own.Linear(), lw.PEDataModule(bars(), 8, insecure_seed=0)), "insecure"),
    "training before": (lambda _: fitted(trained(), own.Loaders(), private()), "trained before"),
    "before a release": (lambda release: fitted(trained(), lw.ImageDataModule(release)), "trained before"),
    "before a plain loader": (lambda release: fitted(trained(), DataLoader(release, 8)), "trained before"),
    "a plain checkpoint": (lambda release: resumed_on(lw.ImageDataModule(release)), "trained before"),
    "training after": (
        lambda _: then(fitted(own.Linear(), own.Loaders(), private()), lambda module: fitted(module, own.Loaders())),
        "no longer those",
    ),
    "BatchNorm after": (
        lambda release: then(fitted(with_batch_norm(), lw.ImageDataModule(release)), see_real_images),
        "no longer those",
    ),
    "after a plain loader": (
        lambda release: then(fitted(with_batch_norm(), DataLoader(release, 8)), see_real_images),
        "other batches",
    ),
    "real images beside a release": (
        lambda release: fitted(own.Linear(), DataLoader(ConcatDataset([release, bars()]), 8)),
        "no guarantee",
    ),
}


@pytest.mark.parametrize("case", NO_GUARANTEE)
def test_a_model_without_a_guarantee_is_refused(case, release):
    make, words = NO_GUARANTEE[case]
    with pytest.raises(lw.UsageError, match=words):
        lw.publish(make(release), "model")
    assert not Path("model").exists()


@pytest.mark.usefixtures("without_exports")
@pytest.mark.parametrize("way", ["loader", "data module", "folder"])
def test_a_release_in_any_form_and_a_test_after_the_fit(way, release):
    release.save("release")
    data = DataLoader(release, 8) if way == "loader" else lw.ImageDataModule("release" if way == "folder" else release)
    fitting = fitted(Classifier(), data)
    if way != "loader":
        fitting.test(fitting.lightning_module, DataLoader(bars(), 8), verbose=False)
    lw.publish(fitting, "model")
    assert json.loads(Path("model/model.json").read_text())["classes"] == release.classes
    with pytest.raises(lw.UsageError, match="not an empty folder"):
        lw.publish(fitting, "model")


@pytest.mark.usefixtures("without_exports")
def test_a_class_name_that_one_image_has_must_be_given():
    folders = ImageFolder(
        write_folders("scans", bars((20, 1))), transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    )
    fitting = fitted(own.Linear(), DataLoader(folders, 8), private())
    with pytest.raises(lw.UsageError, match="'class1' rests on a single image"):
        lw.publish(fitting, "model")
    lw.publish(fitting, "model", classes=["well", "ill"])


@pytest.mark.usefixtures("without_exports")
def test_predict_refuses_a_model_whose_preprocessing_is_unknown(capsys):
    records = own.tensors(change=lambda images: (images - images.mean((2, 3), True)) / images.std((2, 3), True, True))
    lw.publish(fitted(own.Linear(), own.Loaders(records), private()), "model")
    assert main(f"predict --model model --data {write_folders('new', bars((1, 1)))} --out new.csv".split()) == 2
    assert "does not say how a file becomes its input" in capsys.readouterr().err


T = transforms


@pytest.mark.parametrize(
    ("steps", "shape", "black"),
    [
        ([T.ToTensor()], (3, 12, 12), 0),
        ([T.Grayscale(), T.Resize((8, 10)), T.ToTensor(), T.Lambda(lambda x: 2 * x - 1)], (1, 8, 10), -1),
        ([T.Grayscale(3), T.Resize(20, T.InterpolationMode.BICUBIC), T.CenterCrop(16), T.ToTensor()], (1, 16, 16), 0),
        ([T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.25)], (3, 12, 12), -2),
        ([T.PILToTensor()], (3, 12, 12), 0),
        ([T.ToTensor(), T.Lambda(torch.sqrt)], (3, 12, 12), None),
        ([T.ToTensor(), T.Lambda(lambda x: x.flip(2))], (3, 12, 12), None),
        ([T.ToTensor(), T.Lambda(lambda x: x / x.max())], (3, 12, 12), None),
    ],
)
def test_preprocessing_is_found_or_said_to_be_unknown(steps, shape, black):
    folders = ImageFolder(write_folders("scans", bars((5, 5))), T.Compose(steps))
    found = preprocessing_of(OwnData({"train": DataLoader(folders)}, ReadOptions()))
    assert (found.shape, found.scale and found.scale.black[0]) == (shape, black)


class Normed(own.Linear):
    def __init__(self):
        super().__init__()
        self.norm, self.temperature = nn.BatchNorm1d(144), 1.0

    def forward(self, images):
        return super().forward(self.norm(images.flatten(1))) / self.temperature


@pytest.mark.usefixtures("without_exports")
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_batch_that_batchnorm_saw_before_the_fit_is_not_published(is_loaded):
    module, loader = Normed(), DataLoader(own.tensors(), 32)
    if is_loaded:
        module.load_state_dict(module.state_dict() | {"norm.weight": torch.rand(144)})
    module(next(iter(loader))[0])
    fitting = fitted(copy.deepcopy(module), loader, private())
    with pytest.raises(lw.UsageError, match=r"without eval") if is_loaded else nullcontext():
        lw.publish(fitting, "model")
    assert is_loaded or not load_file("model/weights.safetensors")["norm.running_mean"].any()


@pytest.mark.usefixtures("without_exports")
def test_a_copy_of_a_trained_module_and_a_temperature_set_afterwards_are_refused():
    fitted(module := Normed(), loader := DataLoader(own.tensors(), 32))
    with pytest.raises(lw.UsageError, match="trained before"):
        lw.publish(fitted(copy.deepcopy(module), loader, private()), "model")
    fitting = fitted(module := Normed(), loader, private())
    module.temperature = 1.7
    with pytest.raises(lw.UsageError, match="no longer computes"):
        lw.publish(fitting, "model")


def test_a_release_in_the_last_epoch_does_not_cover_real_images_in_the_first(release):
    class Changing(own.Linear):
        def train_dataloader(self):
            return DataLoader(release if self.current_epoch else own.tensors(), 999)

    with pytest.raises(lw.UsageError, match="no guarantee"):
        lw.publish(fitted(Changing(), None, reload_dataloaders_every_n_epochs=1), "model")


@pytest.mark.usefixtures("without_exports")
def test_test_images_need_no_labels():
    unlabelled = [(image, f"scan{n}") for n, (image, _) in enumerate(own.tensors())]
    lw.publish(fitted(own.Linear(), own.Loaders(own.tensors(), unlabelled), private()), "model")
    assert json.loads(Path("model/model.json").read_text())["classes"] == ["0", "1"]


def test_a_flip_does_not_hide_the_crop_and_a_random_crop_is_not_guessed():
    def found(step):
        steps = [transforms.Resize(20), step, transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        records = ImageFolder(folder, transforms.Compose(steps))
        return preprocessing_of(OwnData({"train": DataLoader(records)}, ReadOptions()))

    folder = write_folders("scans", bars((8, 8)))
    assert [step.kind for step in found(transforms.CenterCrop(12)).framing] == ["bilinear", "crop"]
    assert found(transforms.RandomCrop(12)).scale is None
