"""The size of the data is private: nothing that is published, or sent to a peer, follows from it without noise."""

import json
import os
import secrets
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    Net,
    assert_all_refused,
    assert_noise_level,
    at_sites,
    bars,
    by_dp_accounting,
    first_always,
    flat,
    loader,
    on_ranks,
    points,
    roster_of,
    trainer,
    weights_of,
    without_the_check_of_opacus,
    write_folders,
)

from lightning_wgt import Cohort, UsageError, WGTStrategy
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import training
from lightning_wgt.dpsgd.plan import count_event, counted
from lightning_wgt.models import LinearHead
from lightning_wgt.peers.group import Group
from lightning_wgt.privacy.cohort import entries_of
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource


def ledger():
    (file,) = Path("privacy_ledgers").glob("*.jsonl")
    return Ledger.copy_of(file)


def test_a_count_has_the_noise_of_its_event_and_is_never_below_it():
    budget, noise = Budget(1, 1e-5), NoiseSource()
    deviation = count_event(budget).noise_multiplier
    assert_noise_level([counted(5000, budget, noise).units - 5000 for _ in range(1000)], deviation)
    assert min(counted(1, budget, noise).units for _ in range(20)) == np.ceil(deviation)


@pytest.mark.slow
def test_the_plan_follows_from_a_count_that_the_budget_pays_for():
    private, fitting = DPSGD(1.0), trainer(max_epochs=2)
    fitting.callbacks.append(private)
    fitting.fit(Net(), loader(points(2000), 200))
    size = private.state_dict()["plans"][0]["sampling"]["records"]
    (first, count), *steps = ledger().entries
    assert (first, count, size != 2000) == ("size", count_event(Budget(1, 1e-5)), True)
    assert [event.sampling_rate for _, event in steps] == [200 / size] * 2 * int(np.ceil(size / 200))
    assert 0.98 < by_dp_accounting(Counter(event for _, event in ledger().entries)) <= private.spent <= 1
    assert "number of images is protected too" in private.statement


def test_a_public_size_sets_the_plan_and_costs_nothing():
    private = DPSGD(1.0, public_size=80)
    trainer(max_epochs=1, callbacks=[private]).fit(Net(), loader(points(64), 8))
    assert [(name, event.sampling_rate) for name, event in ledger().entries] == [("step", 0.1)] * 10
    assert "given in place of the true number of images" in private.statement
    for size in (0, 2.5, "80", True):
        with pytest.raises(UsageError, match="public_size must be a whole number"):
            DPSGD(1.0, public_size=size)


def test_a_run_resumes_on_its_own_count_but_not_on_clearly_other_data():
    first = trainer(max_steps=6, callbacks=[DPSGD(8.0)])
    first.fit(Net(), loader())
    first.save_checkpoint("saved.ckpt")
    with pytest.raises(UsageError, match="Keep the data as it was"):
        trainer(max_steps=6, callbacks=[DPSGD(8.0)]).fit(Net(), loader(points(640)), ckpt_path="saved.ckpt")
    assert len(ledger().entries) == 1 + 6


def blind_the_mechanisms(patch):
    """Every mechanism ignores its input. Whatever still differs between two data sets has passed none."""
    noised = Mechanism._noised

    def blind(mechanism, value, *_):
        mechanism._noise = NoiseSource(len(mechanism._ledger.entries))
        return noised(mechanism, torch.full(value.shape, 1.0 if value.ndim else 100.0))

    def blind_opacus(optimizer):
        for parameter in optimizer.params:
            parameter.grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))

    patch.setattr(Mechanism, "_noised", blind)
    patch.setattr("opacus.optimizers.DPOptimizer.add_noise", blind_opacus)


@pytest.mark.slow
@pytest.mark.parametrize(("arm", "images_of_a_patient"), first_always(("dpsgd", 2), ("opacus", 1)))
def test_no_file_of_a_published_model_tells_neighbours_apart(tmp_path, monkeypatch, arm, images_of_a_patient):
    blind_the_mechanisms(monkeypatch)
    monkeypatch.setattr(training, "_ATTACKED_STEP", 1)
    without_the_check_of_opacus(monkeypatch.setattr)
    files = sorted(write_folders(tmp_path, bars((64, 64))).glob("*/*.png"))
    flags = f"--epsilon 4 --arms {arm} --model test_resnet --attack-seconds 0.01 --outsiders 0".split()
    flags += ["--pretrained", weights_of("test_resnet", tmp_path), "--recipes", '{"dpsgd": {"epochs": 3}}']
    published, sizes = [], []
    for left_out in (0, images_of_a_patient):
        rows = [
            [file, file.parent.name, "test" if n % 16 > 13 else "train", f"P{n // 2}"] for n, file in enumerate(files)
        ]
        rows = [["path", "label", "split", "patient"], *rows[left_out:]]
        Path("list.csv").write_text("\n".join(",".join(map(str, row[: 2 + images_of_a_patient])) for row in rows))
        assert main(["compare", "--data", "list.csv", "--out", f"out{left_out}", *flags]) == 0
        (folder,) = Path(f"out{left_out}/models").iterdir()
        published.append({file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".pt2"})
        program = torch.export.load(folder / "model.pt2")  # Its archive holds a random id.
        published[-1]["program"] = program.module()(torch.ones(2, 1, 12, 12)).tolist()
        sizes.append(json.loads(Path(f"out{left_out}/results.json").read_text())["data"]["train_images"])
    assert sizes == [112, 112 - images_of_a_patient]
    assert published[0] == published[1]


def told_to_peers(rank, sites, missing, pooled=False):
    """All that this rank says beside WGT's steps, and the model that those lead to."""
    told, patch = [], pytest.MonkeyPatch()
    blind_the_mechanisms(patch)
    patch.setattr(secrets, "token_hex", lambda count: "a" * 2 * count)
    patch.setattr(time, "time_ns", lambda: 0)  # The watchdog names its keys by the clock.
    for name in ("all_gather", "broadcast"):

        def noting(group, *args, send=getattr(Group, name)):  # noqa: B008
            told.extend([repr(args)] * (group.size > 1))
            return send(group, *args)

        patch.setattr(Group, name, noting)
    torch.manual_seed(0)
    module, private = Net(LinearHead(4, 3)), DPSGD(4.0, pooled=pooled, ledger_dir=f"ledgers{missing}{rank}")
    module.validation_step = lambda batch, batch_idx: None
    options = {"strategy": WGTStrategy(site_weights="size", sites=sites and sites[rank]), "enable_checkpointing": False}
    if not sites:
        os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank))
        options |= {"num_nodes": 2, "use_distributed_sampler": False}
    less = missing * (rank == 1)
    trainer(max_epochs=2, callbacks=[private], **options).fit(
        module, loader(points(101 - less), 20), loader(points(9 - less), 8)
    )
    return told, flat(module).tolist(), private.statement


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hosts", "sites", "pooled"])
def test_peers_hear_nothing_that_tells_neighbours_apart(tmp_path, kind):
    sites = kind != "hosts" and roster_of(tmp_path, (True, False))
    whole, less = (
        (at_sites if sites else on_ranks)(2, told_to_peers, sites or None, missing, kind == "pooled")
        for missing in (0, 1)
    )
    assert len(whole[1][0]) > 10
    for one, other in zip(whole, less, strict=True):
        assert one[0] == other[0]
        assert one[1:] == other[1:]


def on_hosts(rank, size):
    os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank))
    trainer(strategy="wgt", num_nodes=2, max_steps=1, callbacks=[DPSGD(8.0)]).fit(Net(), loader(points(size[rank])))


@pytest.mark.slow
def test_hosts_with_clearly_different_data_are_refused_without_a_true_number():
    results = on_ranks(2, on_hosts, (64, 777), may_fail=True)
    assert_all_refused(results, "use_distributed_sampler=False")
    assert "777" not in results[0].message


def fit_at_a_site(rank, sites, features, batch_size, pooled=(True, True)):
    class Failing(Net):
        def on_train_start(self):
            assert batch_size == 8

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + batch[1].item())

    private = DPSGD(2.0, pooled=pooled[rank], cohort="../cohort")
    trainer(strategy=WGTStrategy(sites=sites[rank]), max_steps=3, callbacks=[private]).fit(
        Failing(torch.nn.Linear(features, 3)), loader(batch_size=batch_size)
    )


@pytest.mark.slow
def test_sites_spend_nothing_on_a_mistake_and_one_count_however_often_they_start(tmp_path):
    sites, cohort = roster_of(tmp_path, (True, False)), Cohort.create("cohort", 2)
    assert_all_refused(at_sites(2, fit_at_a_site, sites, 5, 8, may_fail=True), "made-up batch")
    assert_all_refused(at_sites(2, fit_at_a_site, sites, 4, 8, (True, False), may_fail=True), "DPSGD(pooled=...)")
    assert (cohort.spent, list(Path().rglob("*.jsonl"))) == (0, [])
    assert {failure.kind for failure in at_sites(2, fit_at_a_site, sites, 4, 16, may_fail=True)} == {"AssertionError"}
    assert 0 < cohort.spent < 0.2
    at_sites(2, fit_at_a_site, sites, 4, 8)
    assert (len(entries_of(cohort)), cohort.spent) == (1, pytest.approx(2, abs=0.01))
    assert [[name for name, _ in Ledger.copy_of(file).entries] for file in Path().rglob("*.jsonl")] == [
        ["size", "step", "step", "step"]
    ] * 2
