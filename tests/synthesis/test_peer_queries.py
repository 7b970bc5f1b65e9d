"""What a site does with a query that no run would send."""

import math
from unittest.mock import Mock

import pytest
import torch
from support import bars

from lightning_wgt import UsageError, Warp
from lightning_wgt.peers.encoding import decode, encode
from lightning_wgt.peers.group import SingleProcess
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.private.workers import Worker

POINTS = torch.zeros(4, 6)
EVENT = {"kind": "gaussian", "noise_multiplier": 20.0, "sampling_rate": 1.0}
OWN_FIELDS = {
    "Votes": {"top_k": 2},
    "FamilyVotes": {"families": 2},
    "GuidedVotes": {"clips": [1.0, 1.0]},
    "LogDistances": {"guess": 1.0},
    "SecondMoments": {"projections": [torch.eye(6)] * 2},
    "ErrorVotes": {"head": torch.zeros(2, 7)},
}


def message(kind="Votes", name="round 1", event=EVENT, **changes):
    fields = {
        "view": "basis 6",
        "candidates": [POINTS] * 2,
        "all_classes": False,
        **OWN_FIELDS.get(kind, {}),
        **changes,
    }
    return name, (kind, fields), event


@pytest.fixture
def site():
    images, ledger = bars(), Ledger(Budget(1, 1e-5))
    images.take = Mock(wraps=images.take)
    candidates = CandidateSource(Warp(), "dct", images.classes, images.image_shape, torch.device("cpu"))
    worker = Worker(SingleProcess(), candidates, Voters(images, candidates.view_named, ledger, NoiseSource()))
    return lambda sent: worker._handle("answer", *decode(encode(sent))), images.take, ledger


@pytest.mark.parametrize("kind", OWN_FIELDS)
def test_a_sound_query_is_answered(site, kind):
    answer, take, ledger = site
    assert answer(message(kind)).isfinite().all()
    assert (take.called, len(ledger.entries)) == (True, 1)


@pytest.mark.parametrize(
    "sent",
    [
        *(message(view=view) for view in ("", "pixels", "basis", "basis 0", "basis -5", "basis 9999", 3)),
        *(message(view=view) for view in ("basis x", "bands 99", "other 3", "nothing")),
        *(message(candidates=value) for value in ([], [POINTS], [POINTS] * 3, POINTS, None, [1, 2])),
        *(
            message(candidates=[POINTS, points])
            for points in (POINTS[0], POINTS[:0], POINTS[:, :0], POINTS.long(), POINTS.double(), POINTS / 0)
        ),
        message(candidates=[torch.zeros(4, 100)] * 2),
        message(all_classes=1),
        message(all_classes=True, candidates=[POINTS, POINTS[:3]]),
        message(colour="red"),
        *(message(top_k=value) for value in (0, -1, 0.01, 1.5, True, "2", 10**400)),
        message(top_k=5000, candidates=[torch.zeros(5000, 1)] * 2),
        *(message("FamilyVotes", families=value) for value in (0, -2, 3, 8, 2.0)),
        *(message("GuidedVotes", clips=[1.0, clip]) for clip in (0.0, -1.0, math.nan, math.inf, "1", POINTS)),
        message("GuidedVotes", clips=[1.0]),
        message("GuidedVotes", absolute="yes"),
        *(message("GuidedVotes", projection=value) for value in (torch.eye(5), torch.eye(6) / 0, torch.ones(6, 5000))),
        *(message("LogDistances", guess=value) for value in (0.0, -1.0, math.nan, None)),
        message("LogDistances", counted=2),
        *(message("SecondMoments", projections=value) for value in ([torch.eye(6)], [torch.eye(5)] * 2, None)),
        message("SecondMoments", projections=[torch.ones(6, 4096)] * 2, candidates=[torch.zeros(9, 6)] * 2),
        *(message("ErrorVotes", head=value) for value in (torch.zeros(3, 7), torch.zeros(2, 6), torch.zeros(2, 7) / 0)),
        *(message("ErrorVotes", damping=value) for value in (torch.eye(5), torch.eye(6) / 0, torch.ones(6, 5000), 1)),
        message(view="findings"),
        *(message(view=view) for view in ("network 1", "detail")),
        message("Query"),
        *(message(name=name) for name in (None, 7, "x" * 1000, "two\nlines")),
        *(message(event=value) for value in (None, {}, {"kind": "none"}, EVENT | {"extra": 1}, EVENT | {"kind": []})),
        *(message(event=EVENT | {"sampling_rate": rate}) for rate in (0.01, 2.0, "1", POINTS)),
        *(
            message(event={"kind": kind, "noise_multiplier": scale})
            for kind in ("gaussian", "laplace")
            for scale in (0.0, -1.0, 1e-9, 0.5, 1e300, math.nan, math.inf, "9", torch.tensor(20.0))
        ),
        message("GuidedVotes", event={"kind": "laplace", "noise_multiplier": 20.0}),
        ("round 1", ("Votes", None), EVENT),
        ("round 1", "Votes", EVENT),
        ("round 1",),
    ],
)
def test_a_query_out_of_range_is_refused_before_an_image_is_read(site, sent):
    answer, take, ledger = site
    with pytest.raises(UsageError):
        answer(sent)
    assert (take.called, ledger.entries) == (False, [])


def test_a_query_past_what_is_left_of_the_budget_reads_no_image(site):
    answer, take, ledger = site
    answer(message(event=EVENT | {"noise_multiplier": 4.0}))
    take.reset_mock()
    with pytest.raises(UsageError, match="past its budget"):
        answer(message(name="round 2", view="tones", event=EVENT | {"noise_multiplier": 4.0}))
    assert (take.called, len(ledger.entries)) == (False, 1)
