from dataclasses import dataclass
from typing import Any

import pytest

from dflash_pipeline.common.typed import as_type


@dataclass(frozen=True)
class Inner:
    share: float


@dataclass(frozen=True)
class Outer:
    count: int
    parts: list[Inner]
    notes: dict[str, Any] | None = None


def test_nested_values_are_built_and_defaults_filled_in():
    assert as_type(Outer, {"count": 1, "parts": [{"share": 2}], "unknown": 0}) == Outer(1, [Inner(2)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": True}, "count cannot be True"),
        ({"count": 1.0}, "count cannot be 1.0"),
        ({"count": 2**64}, "count cannot be"),
        ({"parts": {}}, "parts cannot be"),
        ({"parts": [{}]}, "share is missing"),
        ({"parts": [{"share": float("nan")}]}, "share cannot be nan"),
        ({"notes": []}, "notes cannot be"),
    ],
)
def test_the_part_that_does_not_fit_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        as_type(Outer, {"count": 1, "parts": []} | change)
