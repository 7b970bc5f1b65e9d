import json
import os
import signal

import dp_accounting
import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from support import bars, on_ranks, write_folders
from torch import nn

from lightning_wgt import Glyphs, Notice, Pool, Release, UsageError, Warp, synthesize
from lightning_wgt.data.images import ImageSet
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.synthesis.release.release import ledger_of


def pixels(images):
    return images.take(range(len(images))).flatten(1).numpy()


def usefulness(release, real):
    return KNeighborsClassifier(9).fit(pixels(release), release.labels).score(pixels(real), real.labels)


def independent_epsilon(ledger_text, delta=1e-5):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for line in ledger_text.splitlines()[1:]:
        event = json.loads(line)["event"]
        kind = dp_accounting.GaussianDpEvent if event["kind"] == "gaussian" else dp_accounting.LaplaceDpEvent
        accountant.compose(kind(event["noise_multiplier"]))
    return accountant.get_epsilon(delta)


@pytest.mark.slow
def test_guided_votes_learn_digits_and_spend_exactly_the_budget(digits):
    release = synthesize(digits.subset(range(4000)), 4.0, images=3000, insecure_seed=0)
    assert (release.epsilon, release.delta, len(release)) == (4.0, 1e-5, 3000)
    assert independent_epsilon(ledger_of(release)) == pytest.approx(4.0, rel=1e-3)
    assert usefulness(release, digits.subset(range(4000, 5000))) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(270, 270), (900, 150)])
def test_few_images_or_a_rare_class_do_not_pull_the_classes_together(counts):
    real = bars(counts)
    wanted = [pixels(real)[real.labels == label].mean(axis=0) for label in (0, 1)]
    for seed in range(5):
        release = synthesize(real, 6.0, images=600, insecure_seed=seed)
        for label in (0, 1):
            error = np.linalg.norm(pixels(release)[release.labels == label].mean(axis=0) - wanted[label])
            assert error < 0.2 * np.linalg.norm(wanted[0] - wanted[1])


@pytest.mark.slow
def test_without_a_budget_to_speak_of_nothing_is_learnt(digits):
    assert (
        usefulness(
            synthesize(digits.subset(range(4000)), 1e-3, images=1000, insecure_seed=0), digits.subset(range(4000, 5000))
        )
        < 0.3
    )


@pytest.mark.slow
def test_count_votes_improve_on_glyphs(digits):
    release = synthesize(
        digits.subset(range(4000)), 8.0, generator=Glyphs(), votes="counts", rounds=8, images=2000, insecure_seed=0
    )
    held_out = digits.subset(range(4000, 5000))
    assert usefulness(release, held_out) > max(0.6, usefulness(release.rounds[0], held_out) + 0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"projection": "threshold"},
        {"projection": "bounded_lipschitz"},
        {"noise": "laplace"},
        {"noise": "laplace", "top_k": 2},
        {"top_k": 3, "selection": "rank"},
        {"lookahead": 2, "scales": [0.3], "embedder": "pixels"},
    ],
    ids=str,
)
def test_every_option_of_count_votes_sorts_a_pool_within_the_budget(options):
    release = synthesize(
        bars((200, 200)),
        5.0,
        generator=Pool(bars((60, 60), seed=1)),
        votes="counts",
        rounds=3,
        population=12,
        images=12,
        insecure_seed=0,
        **options,
    )
    assert 4.5 < independent_epsilon(ledger_of(release)) <= 5.001
    assert KNeighborsClassifier(1).fit(pixels(bars()), bars().labels).score(pixels(release), release.labels) > 0.9


@pytest.mark.parametrize("votes", ["guided", "counts"])
@pytest.mark.parametrize("epsilon", [0.01, 1e4])
@pytest.mark.parametrize(("side", "channels"), [(2, 1), (13, 3)])
def test_an_empty_or_tiny_class_keeps_its_label(votes, epsilon, side, channels):
    release = synthesize(bars((30, 1, 0), side, channels), epsilon, votes=votes, rounds=2, images=60)
    assert set(release.labels) == {0, 1, 2}
    assert release[0][0].shape == (channels, side, side)


def test_blank_images_work():
    blank = ImageSet(np.zeros((400, 1, 8, 8), "u1"), [0, 1] * 200, "ab")
    assert pixels(synthesize(blank, 100.0)).mean() < 0.02


def test_shares_and_size_come_from_noisy_counts():
    counts = np.array(
        [np.bincount(synthesize(bars((150, 50), 8), 3.0, votes="counts", rounds=1).labels) for _ in range(6)]
    )
    assert len({first / second for first, second in counts}) > 3
    assert len(set(counts.sum(axis=1))) > 3
    assert 2 < counts[:, 0].sum() / counts[:, 1].sum() < 4.5


@pytest.mark.slow
@pytest.mark.system_entropy
def test_a_run_leaves_the_global_generators_alone_and_is_new_each_time():
    state = torch.get_rng_state()
    first, second = (synthesize(bars(), 5.0, images=20) for _ in range(2))
    assert torch.get_rng_state().equal(state)
    assert first.private
    assert not np.array_equal(pixels(first), pixels(second))


@pytest.mark.slow
def test_an_insecure_seed_repeats_and_marks_the_release():
    with pytest.warns(Notice, match="not private"):
        first, second = (synthesize(bars(), 5.0, insecure_seed=1) for _ in range(2))
    assert np.array_equal(pixels(first), pixels(second))
    assert not first.private
    assert first.statement.startswith("NOT PRIVATE")


@pytest.mark.slow
def test_inferred_settings_are_noticed_and_stated(tmp_path):
    source = write_folders(tmp_path / "data", bars())
    with pytest.warns(Notice, match="class names, the number of channels"):
        assert (
            "read off the private files: the number of channels, the class names."
            in synthesize(source, 1.0, size=12).statement
        )
    assert "read off" not in synthesize(source, 1.0, size=12, channels=1, classes=["class0", "class1"]).statement


@pytest.mark.slow
def test_groups_make_the_patient_the_unit(tmp_path):
    source = write_folders(tmp_path / "data", bars((100, 100)))
    release = synthesize(source, 1e4, groups=lambda path: int(path.stem) % 20)
    assert "one patient" in release.statement
    assert len(release) == pytest.approx(5 * 20 * 2**0.5, abs=5), "each patient counts 1/√2 in both classes"
    with pytest.raises(UsageError, match="one patient for each of the 200"):
        synthesize(source, 1.0, groups=[1, 2])


@pytest.mark.slow
def test_unlabelled_images(tmp_path):
    source = write_folders(tmp_path / "data", bars((200,))) / "class0"
    release = synthesize(source, 20.0, labelled=False)
    assert release.classes == ["all"]
    np.testing.assert_allclose(pixels(release).mean(axis=0), pixels(bars((200,))).mean(axis=0), atol=0.25)


class BatchCentred(nn.Module):
    def forward(self, images):
        return (images - images.mean(dim=0)).flatten(1)


class Broken(Warp):
    def vary(self, samples, scale):
        return samples.view(7)


class Rescaled(Warp):
    def __init__(self, black, white):
        self.black, self.white = black, white

    def random(self, label, n):
        return self.black + (self.white - self.black) * torch.rand(n, *self.image_shape)


@pytest.mark.slow
def test_count_votes_do_not_repeat_their_population_in_each_part_of_a_release_of_large_images():
    options = {"votes": "counts", "rounds": np.int64(1), "population": np.int32(64), "scales": np.array([0.3])}
    release = synthesize(bars((3, 3), side=150, channels=3), 1.0, images=384, insecure_seed=0, **options)
    assert len(np.unique(release._pixels.reshape(384, -1)[:, ::97], axis=0)) > 250
    release.save("release")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generator": Rescaled(-1, 1)}, r"pixels in \[0, 1\]"),
        ({"generator": Rescaled(0, 255)}, r"pixels in \[0, 1\]"),
        ({"source": "missing"}, "does not exist"),
        ({"source": bars((9,))}, "at least two"),
        ({"epsilon": 0}, "epsilon"),
        ({"delta": 1}, "delta"),
        ({"votes": "loud"}, "votes"),
        ({"rounds": 0}, "rounds"),
        ({"noise": "laplace"}, "needs votes='counts'"),
        ({"colour": "red"}, "no option 'colour'"),
        ({"generator": Warp}, "must be an object"),
        ({"generator": Broken()}, "before any budget"),
        ({"generator": Glyphs(texts=["图", "书"])}, "No font"),
        ({"generator": Pool(bars())}, "holds 80 of the private images"),
        ({"embedder": BatchCentred()}, "different batches"),
    ],
)
def test_bad_input_is_refused_before_any_budget_is_spent(tmp_path, changes, message):
    arguments = {"source": bars(), "epsilon": 1.0, "cache_dir": tmp_path / "cache"}
    with pytest.raises(UsageError, match=message):
        synthesize(**arguments | changes)
    assert all(len(file.read_text().splitlines()) == 1 for file in tmp_path.rglob("*.jsonl"))
    assert synthesize(**arguments, images=4).epsilon == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rounds": 6}, "rounds=3, not 6"),
        ({"epsilon": 2.0}, "epsilon=1.0"),
        ({"source": bars(seed=1)}, "other images"),
        ({"generator": Glyphs()}, "Warp"),
    ],
)
def test_a_cache_gives_the_same_release_or_refuses(tmp_path, changes, message):
    arguments = {"source": bars(), "epsilon": 1.0, "rounds": 3, "cache_dir": tmp_path / "cache"}
    first = synthesize(**arguments)
    ledger = (tmp_path / "cache/ledger.jsonl").read_bytes()
    with pytest.raises(UsageError, match=message):
        synthesize(**arguments | changes)
    assert np.array_equal(pixels(synthesize(**arguments)), pixels(first))
    assert (tmp_path / "cache/ledger.jsonl").read_bytes() == ledger


def synthesize_until_killed(rank, folder, votes, entries):
    record = Ledger.record

    def record_then_die(ledger, *args):
        record(ledger, *args)
        if len(ledger.entries) == entries:
            os.kill(os.getpid(), signal.SIGKILL)

    Ledger.record = record_then_die
    return pixels(synthesize(bars((200, 200)), 5.0, votes=votes, rounds=4, images=50, cache_dir=folder))


@pytest.mark.slow
@pytest.mark.parametrize(("votes", "entries"), [("guided", 9), ("counts", 3)])
def test_a_killed_run_resumes_without_spending_again(tmp_path, votes, entries):
    assert on_ranks(1, synthesize_until_killed, tmp_path, votes, entries, may_fail=True) == ["no result"]
    before = (tmp_path / "ledger.jsonl").read_text()
    assert not (tmp_path / "release").exists()
    (resumed,) = on_ranks(1, synthesize_until_killed, tmp_path, votes, None)
    after = (tmp_path / "ledger.jsonl").read_text()
    assert after.startswith(before)
    assert independent_epsilon(after) == pytest.approx(5.0, rel=1e-3)
    # The stored answers and the public seed determine the release.
    (tmp_path / "release").rename(tmp_path / "first")
    assert np.array_equal(on_ranks(1, synthesize_until_killed, tmp_path, votes, None)[0], resumed)


@pytest.mark.slow
def test_two_runs_on_one_cache_spend_once(tmp_path):
    first, second = on_ranks(2, synthesize_until_killed, tmp_path, "guided", None)
    assert np.array_equal(first, second)
    assert np.array_equal(pixels(Release.load(tmp_path / "release")), first)


@pytest.mark.slow
def test_an_emptied_ledger_is_no_fresh_budget(tmp_path):
    on_ranks(1, synthesize_until_killed, tmp_path, "counts", 2, may_fail=True)
    (tmp_path / "ledger.jsonl").write_bytes(b"")
    with pytest.raises(UsageError, match="what was spent is unknown"):
        synthesize(bars((200, 200)), 5.0, votes="counts", rounds=4, images=50, cache_dir=tmp_path)
