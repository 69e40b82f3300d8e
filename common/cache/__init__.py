"""The feature cache, in the format that docs/cache-format.md specifies."""

from .reader import FeatureCache

__all__ = ["FeatureCache"]
