"""What each site runs under torchrun. It follows docs/wgt.md, and can kill a rank once."""

import json
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from support import accuracy, bars, flat

import lightning_wgt as lw
from lightning_wgt.models import Classifier

rank, victim = int(os.environ["RANK"]), int(sys.argv[1])


class KilledOnce(L.Callback):
    def on_train_batch_start(self, trainer, *args):
        if rank == victim and trainer.global_step == 30 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_start(self, trainer, module):
        self.first_step = trainer.global_step


counts = [0, 0, 0]
counts[rank % 3] = 32 + 16 * rank
data = lw.ImageDataModule(bars(counts, seed=rank), 8, val_fraction=0, test_fraction=0)
model, watcher = Classifier(), KilledOnce()
trainer = L.Trainer(
    strategy=lw.WGTStrategy(timeout=timedelta(seconds=90), site_weights="size"),
    accelerator="cpu",
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    use_distributed_sampler=False,
    max_epochs=8,
    callbacks=[watcher, ModelCheckpoint("checkpoints", save_last=True)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, data, ckpt_path="last")
result = {
    "first": watcher.first_step,
    "last": trainer.global_step,
    "accuracy": accuracy(model, bars((20, 20, 20), seed=9)),
}
Path(f"result{rank}.json").write_text(json.dumps(result | {"weights": float(flat(model).sum())}))
