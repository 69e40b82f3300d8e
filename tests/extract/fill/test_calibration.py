import pytest
import torch

from dflash_pipeline.common.cache.codecs import EXACT, FeatureShape
from dflash_pipeline.extract.fill.calibration import calibrate
from dflash_pipeline.extract.fill.quantisers import lloyd_max
from support.features import awkward_features


def test_sinks_stay_out_of_the_statistics():
    shape = FeatureShape(taps=2, hidden=160)
    features = awkward_features(shape.width)
    rms_without_sink = features[1:].float().square().mean(0).sqrt()
    torch.testing.assert_close(calibrate([features], EXACT, shape, seed=0).rms, rms_without_sink, rtol=0.02, atol=0)


def test_levels_are_lloyd_max():
    assert lloyd_max(1).tolist() == pytest.approx([-0.7979, 0.7979], abs=1e-4)
    assert lloyd_max(2).tolist() == pytest.approx([-1.5104, -0.4528, 0.4528, 1.5104], abs=1e-3)
