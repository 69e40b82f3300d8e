"""The learning rate, step by step."""

import math
from dataclasses import dataclass

DECAY_SHARE = 0.2


@dataclass(frozen=True)
class Schedule:
    """Warm up, hold, decay. Until the decay nothing depends on the length, so a run can be lengthened from there."""

    peak: float
    warmup: int
    steps: int

    @property
    def decay_from(self) -> int:
        return self.steps - math.ceil(DECAY_SHARE * self.steps)

    def rate(self, steps_done: int) -> float:
        rate = self.peak * min((steps_done + 1) / self.warmup, 1)
        if steps_done >= self.decay_from:
            rate *= (self.steps - steps_done) / (self.steps - self.decay_from + 1)
        return rate
