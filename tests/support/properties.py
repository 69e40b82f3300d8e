"""What every property test shares."""

from hypothesis import settings

# The same examples on every run, nothing written to disk, and no clock that a busy machine could miss.
quick = settings(derandomize=True, database=None, deadline=None, max_examples=50)
