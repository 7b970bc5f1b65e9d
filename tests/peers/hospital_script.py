"""What each host runs with plain python. It trains once for each name that it is given, in a folder of that name."""

import os
import sys
import time
from pathlib import Path

import lightning as L
from support import accuracy, bars, flat

import lightning_wgt as lw
from lightning_wgt.models import Classifier

name, home = sys.argv[1], Path.cwd()


class Paced(L.Callback):
    """Shows how far this site is. While the test disturbs the run, it takes its time."""

    def on_train_batch_end(self, trainer, *args):
        Path(f"step{trainer.global_step}").touch()
        while Path("..", "..", f"hold at {trainer.global_step}").exists():
            time.sleep(0.05)
        time.sleep(0.05 * Path("..", "..", "slowly").exists())


for run in sys.argv[2:]:
    (home / run).mkdir(exist_ok=True)
    os.chdir(home / run)
    sites = lw.Sites(home.parent / "roster.json", identity=home / "identity")
    rank = sites.names.index(name)
    L.seed_everything(rank)
    counts = [0, 0, 0]
    counts[rank] = 48 + 16 * rank
    model = Classifier()
    trainer = L.Trainer(
        strategy=lw.WGTStrategy(sites=sites), devices=1, max_epochs=12, callbacks=[Paced()], enable_progress_bar=False
    )
    trainer.fit(model, lw.ImageDataModule(bars(counts, seed=rank), 8, val_fraction=0, test_fraction=0))
    Path("result").write_text(f"{flat(model).tobytes().hex()} {accuracy(model, bars((20, 20, 20), seed=9))}")
