"""Stage two: the drafter, its training loop, checkpoints, export and evaluation."""
