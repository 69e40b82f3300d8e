"""How damage to a cache is told to the user."""

from dflash_pipeline.common.errors import UserError

NAMED_FILES = 20
Faults = dict[str, str]  # what is wrong with each damaged file, by its key
FOREIGN = "it belongs to another cache, or to another place in this one"


class DamagedCache(UserError):
    """Files that were recorded as complete are missing or changed."""

    faults: Faults


def damage_error(url: str, faults: Faults) -> DamagedCache:
    error = DamagedCache(
        f"The cache {url} is damaged:\n{describe_faults(faults)}\n"
        "Run its `dflash extract` command again with --verify, which rebuilds only what is damaged."
    )
    error.faults = faults
    return error


def describe_faults(faults: Faults) -> str:
    lines = [f"  {key}: {fault}" for key, fault in list(faults.items())[:NAMED_FILES]]
    if len(faults) > NAMED_FILES:
        lines.append(f"  and {len(faults) - NAMED_FILES:,} more")
    return "\n".join(lines)


def wrong_size(found: int, expected: int) -> str:
    fault = "truncated" if found < expected else "too long"
    return f"{fault} ({found:,} bytes instead of {expected:,})"
