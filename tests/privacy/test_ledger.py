import pytest
from support import Failure, on_ranks

from lightning_wgt import UsageError
from lightning_wgt.privacy.events import Budget, GaussianEvent
from lightning_wgt.privacy.ledger import Ledger

BUDGET = Budget(1, 1e-5)
A_TENTH = GaussianEvent(11.8)


@pytest.fixture
def path(tmp_path):
    ledger = Ledger(BUDGET, tmp_path / "ledger.jsonl")
    for _ in range(3):
        ledger.record("round", A_TENTH)
    return ledger.path


def test_reopening_continues_the_same_account(path):
    before = path.read_bytes()
    ledger = Ledger(BUDGET, path)
    assert (ledger.fits(A_TENTH, 7), ledger.fits(A_TENTH, 8)) == (True, False)
    ledger.record("round", A_TENTH)
    assert path.read_bytes().startswith(before)
    assert len(Ledger(BUDGET, path).entries) == 4


def spend_all(rank, path):
    ledger, count = Ledger(BUDGET, path), 0
    try:
        while True:
            ledger.record("round", A_TENTH)
            count += 1
    except UsageError:
        return count


@pytest.mark.slow
def test_processes_on_one_ledger_share_its_budget(tmp_path):
    counts = on_ranks(3, spend_all, tmp_path / "ledger")
    assert not any(isinstance(count, Failure) for count in counts)
    assert sum(counts) == len(Ledger(BUDGET, tmp_path / "ledger").entries) == 10


def test_a_write_cut_at_any_byte_loses_no_finished_entry(path):
    whole = path.read_bytes()
    start = whole.rindex(b"\n", 0, -1) + 1
    for cut in range(start, len(whole), 7):
        path.write_bytes(whole[:cut])
        path.with_name("ledger.jsonl.count").write_text("2\n")  # It is written only after the entry.
        Ledger(BUDGET, path).record("round", A_TENTH)
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"gaussian"', b'"other"', "damaged"),
        (b'{"name"', b"{", "damaged"),
        (b'"format": 1', b'"format": 4', "Upgrade"),
        (b'"secure": true', b'"secure": false', "insecure_seed"),
    ],
)
def test_a_damaged_or_newer_ledger_is_refused(path, old, new, message):
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(UsageError, match=message):
        Ledger(BUDGET, path)


def test_the_budget_cannot_change(path):
    with pytest.raises(UsageError, match="cannot change"):
        Ledger(Budget(2, 1e-5), path)


def test_a_ledger_deleted_during_a_run_stops_it(path):
    ledger = Ledger(BUDGET, path)
    path.unlink()
    with pytest.raises(UsageError, match="deleted"):
        ledger.record("round", A_TENTH)
