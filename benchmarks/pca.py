"""Calibrating, encoding and decoding pca at the reference job's 25,600 features, on random correlated ones."""

import click
import torch
from shapes import clock, default_device, report

from dflash_pipeline.common.cache.codecs import CODECS, FeatureShape
from dflash_pipeline.common.cache.encoding import BandEncoding
from dflash_pipeline.extract.fill.calibration import calibrate
from dflash_pipeline.extract.plan.sizes import MIN_TOKENS_PER_FEATURE

TAPS = 5
PACK = 4096


@click.command(help=__doc__)
@click.option("--hidden", default=5120)
def main(hidden: int) -> None:
    device = default_device()
    shape = FeatureShape(TAPS, hidden)
    width = shape.width
    directions = torch.randn(hidden, width, device=device) / torch.arange(1, hidden + 1, device=device)[:, None].sqrt()

    def features() -> torch.Tensor:
        noise = 0.3 * torch.randn(PACK, width, device=device)
        return (torch.randn(PACK, hidden, device=device) @ directions + noise).bfloat16()

    batches = MIN_TOKENS_PER_FEATURE * width // PACK + 1
    began = clock()
    calibration = calibrate((features() for _ in range(batches)), CODECS["pca"], shape, seed=0)
    encoding = BandEncoding(CODECS["pca"], shape, calibration, device)
    seconds = clock() - began
    unseen = features()
    error = float((encoding.decode(encoding.encode(unseen)) - unseen).norm() / unseen.float().norm())
    peak = torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else None
    report(features=width, tokens=batches * PACK, calibration_seconds=seconds, relative_error=error, peak_gib=peak)


if __name__ == "__main__":
    main()
