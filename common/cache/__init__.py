"""The feature cache, in the format that docs/cache-format.md specifies."""

from typing import TYPE_CHECKING, Any

__all__ = ["FeatureCache"]

if TYPE_CHECKING:
    from .reader import FeatureCache
else:

    def __getattr__(name: str) -> Any:
        """The reader needs torch, which takes seconds to import, and `dflash status` does without both."""
        if name != "FeatureCache":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .reader import FeatureCache

        return FeatureCache
