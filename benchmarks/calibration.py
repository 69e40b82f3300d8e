"""Calibrating, encoding and decoding CODEC at the reference job's 25,600 features, on random correlated ones."""

import math
from collections.abc import Callable

import click
import torch
from shapes import clock, default_device, peak_gib, report, seconds_for

from dflash_pipeline.common.cache.codecs import CODECS, LEARNED, LEARNED_BITS, FeatureShape, learned_codec
from dflash_pipeline.common.cache.encoding import BandEncoding
from dflash_pipeline.common.cache.learned import LearnedEncoding
from dflash_pipeline.extract.fill.calibration import calibrate, calibration_tokens
from dflash_pipeline.extract.fill.learned_calibration import calibrate_learned

TAPS = 5
PACK = 4096


def random_features(shape: FeatureShape, device: torch.device) -> Callable[[], torch.Tensor]:
    """Gives a function that draws a pack of them."""
    strengths = torch.arange(1, shape.hidden + 1, device=device).rsqrt()
    directions = (strengths[:, None] * torch.randn(shape.hidden, shape.width, device=device)).bfloat16()

    def draw() -> torch.Tensor:
        noise = 0.3 * torch.randn(PACK, shape.width, device=device, dtype=torch.bfloat16)
        return torch.randn(PACK, shape.hidden, device=device, dtype=torch.bfloat16) @ directions + noise

    return draw


@click.command(help=__doc__)
@click.argument("name", metavar="CODEC", type=click.Choice(["pca", LEARNED]))
@click.option("--hidden", default=5120)
@click.option("--bits", default=LEARNED_BITS, help="Of the learned codec.")
@click.option("--tokens", type=int, help="To calibrate on. Default: as many as `dflash extract` takes.")
def main(name: str, hidden: int, bits: float, tokens: int | None) -> None:
    device = default_device()
    shape = FeatureShape(TAPS, hidden)
    codec = learned_codec(bits) if name == LEARNED else CODECS[name]
    draw = random_features(shape, device)
    fc = torch.randn(hidden, shape.width, dtype=torch.bfloat16)
    packs = math.ceil((tokens or calibration_tokens(codec, shape, available=0)) / PACK)
    batches = (draw() for _ in range(packs))

    began = clock()
    if name == LEARNED:
        calibration = calibrate_learned(batches, fc, shape, bits, seed=0)
        encoding = LearnedEncoding(calibration, device)
    else:
        calibration = calibrate(batches, codec, shape, seed=0)
        encoding = BandEncoding(codec, shape, calibration, device)
    seconds = clock() - began
    report(codec=name, features=shape.width, tokens=packs * PACK, calibration_seconds=seconds, peak_gib=peak_gib())

    unseen = draw()
    encoded = encoding.encode(unseen)
    error = encoding.decode(encoded) - unseen
    fc = fc.to(device).float()
    report(
        calibration_bytes=len(calibration.to_bytes()),
        relative_error=float(error.norm() / unseen.float().norm()),
        relative_error_after_fc=float((error @ fc.T).norm() / (unseen.float() @ fc.T).norm()),
        encoding_microseconds_per_token=1e6 * seconds_for(lambda: encoding.encode(unseen)) / PACK,
        decoding_microseconds_per_token=1e6 * seconds_for(lambda: encoding.decode(encoded)) / PACK,
    )


if __name__ == "__main__":
    main()
