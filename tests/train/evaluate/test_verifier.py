import pytest
import torch

from dflash_pipeline.train.evaluate.verifier import Verifier
from support.results import relative_error
from support.targets import load_target, solo_features


@pytest.mark.parametrize(
    ("kind", "replays"), [("dense", False), ("sliding", False), ("hybrid", False), ("hybrid", True)]
)
def test_rejected_tokens_leave_no_trace_in_the_target(targets, kind, replays):
    model = load_target(targets(kind))
    ids = torch.randint(300, (40,), generator=torch.Generator().manual_seed(0))
    features, logits = solo_features(model, ids, [1, 3])
    verifier = Verifier(model, [1, 3], drafts=3)
    verifier.replays |= replays
    at = 10
    verifier.prefill(ids[:at])
    for kept in (1, 4, 2, 3, 1, 1, 4):
        wrong = torch.full((4 - kept,), 7)
        verified = verifier.verify(torch.cat([ids[at : at + kept], wrong]))
        assert relative_error(verified.logits[:kept], logits[at : at + kept]) < 1e-4
        assert relative_error(verified.features[:kept], features[at : at + kept]) < 1e-4
        verifier.keep(kept)
        at += kept
