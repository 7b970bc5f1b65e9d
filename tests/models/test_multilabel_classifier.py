"""`Classifier` on images with any number of findings, without and with privacy."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from support import bars, bars_for_findings, trainer

from lightning_wgt import ImageDataModule, UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.models import Classifier
from lightning_wgt.tasks import MULTILABEL


def test_the_loss_is_the_sum_of_each_finding_s_log_loss():
    logits, labels = torch.randn(50, 3), (torch.rand(50, 3) < 0.3).float()
    expected = sum(map(log_loss, labels.T, logits.sigmoid().T))
    assert float(MULTILABEL.loss(logits, labels)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("private", [False, True])
def test_it_learns_each_finding_and_a_checkpoint_stays_multi_label(private):
    model, test = Classifier(), bars_for_findings(200, seed=1)
    fitting = trainer(max_epochs=4, callbacks=[DPSGD(8.0)] * private)
    fitting.fit(model, ImageDataModule(bars_for_findings(800), batch_size=64))
    fitting.save_checkpoint("model.ckpt")
    loaded = Classifier.load_from_checkpoint("model.ckpt").eval()
    assert loaded.hparams.multilabel
    with torch.no_grad():
        assert np.min(roc_auc_score(test.labels, loaded(test.take(range(200))), average=None)) > 0.9


@pytest.mark.parametrize("multilabel", [False, True])
def test_a_model_of_the_other_kind_is_refused(multilabel):
    images = bars((20, 20, 20)) if multilabel else bars_for_findings(60)
    with pytest.raises(UsageError, match="multilabel"):
        trainer(max_steps=1).fit(Classifier(multilabel=multilabel), ImageDataModule(images))
