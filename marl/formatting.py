"""Text formatting that several packages share."""


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1: `"1 run"`, `"1,200 runs"`."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
