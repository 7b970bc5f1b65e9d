"""Modules and data modules as users write them. None of them knows of this package."""

from pathlib import Path

import lightning as L
import torch
import torchvision
from support import bars, write_folders
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchmetrics import Accuracy
from torchvision import transforms

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def scans(counts=(150, 150), side=12):
    write_folders("scans/train", bars(counts, side))
    write_folders("scans/test", bars((30, 30), side, seed=1))
    return str(Path("scans").absolute())


class ResNet(L.LightningModule):
    """torchvision's, with BatchNorm, torchmetrics and a one-cycle schedule. Its later stages are left out."""

    def __init__(self, lr: float = 0.02, epochs: int = 4):
        super().__init__()
        self.save_hyperparameters()
        self.net = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
        self.net.layer2 = self.net.layer3 = self.net.layer4 = self.net.maxpool = nn.Identity()
        self.net.avgpool, self.net.fc = nn.AdaptiveAvgPool2d((3, 1)), nn.Linear(192, 2)
        self.train_accuracy, self.val_accuracy = (Accuracy("multiclass", num_classes=2) for _ in range(2))
        self.train_accuracy.persistent(True)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.train_accuracy(logits, y)
        self.log("train_accuracy", self.train_accuracy)
        return cross_entropy(logits, y)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.val_accuracy(logits := self(x), y)
        self.log_dict({"val_loss": cross_entropy(logits, y), "val_accuracy": self.val_accuracy}, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = len(self.trainer.datamodule.train_dataloader()) * self.hparams.epochs
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Folders(L.LightningDataModule):
    def __init__(self, root: str, batch_size: int = 32):
        super().__init__()
        self.root, self.batch_size = root, batch_size

    def setup(self, stage):
        steps = [
            transforms.Resize(14),
            transforms.CenterCrop(12),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
        augmented = transforms.Compose([transforms.RandomHorizontalFlip(), *steps])
        self.train_set, self.val_set = random_split(
            torchvision.datasets.ImageFolder(f"{self.root}/train", augmented), [0.9, 0.1]
        )
        self.test_set = torchvision.datasets.ImageFolder(f"{self.root}/test", transforms.Compose(steps))

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test_set, self.batch_size)


class ViTWithLoRA(L.LightningModule):
    def __init__(self):
        from peft import LoraConfig, get_peft_model
        from transformers import ViTConfig, ViTForImageClassification

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        vit = ViTForImageClassification(ViTConfig(image_size=16, patch_size=4, initializer_range=0.2, **sizes))
        self.model = get_peft_model(vit, LoraConfig(r=4, target_modules="all-linear", modules_to_save=["classifier"]))

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.02)


class Pictures(Dataset):
    def __init__(self, folder):
        self.folder = torchvision.datasets.ImageFolder(folder)

    def __len__(self):
        return len(self.folder)

    def __getitem__(self, index):
        picture, label = self.folder[index]
        return {"image": picture, "label": label, "file": self.folder.samples[index][0]}


class Processed(L.LightningDataModule):
    """As in Hugging Face's guides: the records are pictures, and the collation resizes and normalises them."""

    def __init__(self, root):
        from transformers import ViTImageProcessor

        super().__init__()
        self.root, self.processor = root, ViTImageProcessor(size={"height": 16, "width": 16})

    def collate(self, records):
        batch = self.processor([record["image"] for record in records], return_tensors="pt")
        batch["labels"] = torch.tensor([record["label"] for record in records])
        return batch

    def train_dataloader(self):
        return DataLoader(Pictures(f"{self.root}/train"), 32, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(Pictures(f"{self.root}/test"), 32, collate_fn=self.collate)


class Linear(L.LightningModule):
    def __init__(self, lr: float = 0.02, outputs: int = 2):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(144, outputs)

    def forward(self, x):
        return self.layer(x.flatten(1))

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def tensors(counts=(150, 150), seed=0, change=lambda images: images):
    """Every image has a black and a white pixel."""
    images = bars(counts, seed=seed)
    pixels = images.take(range(len(images)))
    pixels[:, :, 11, 0], pixels[:, :, 11, 1] = 0, 1
    return TensorDataset(change(pixels), torch.from_numpy(images.labels))


class Loaders(L.LightningDataModule):
    def __init__(self, train=None, test=None, batch_size: int = 32, **options):
        super().__init__()
        self.train_set, self.test_set = train or tensors(), test or tensors((30, 30), 1)
        self.batch_size, self.options = batch_size, options

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, **self.options)

    def test_dataloader(self):
        return DataLoader(self.test_set, self.batch_size, collate_fn=self.options.get("collate_fn"))
