"""The arithmetic of cutting an extent into blocks."""


def ceiling(count: int, size: int) -> int:
    """How many pieces of `size` hold `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceiling(count, size) * size


def even_block(extent: int, largest: int, multiple: int = 1) -> int:
    """A block of about `largest` at most that cuts `extent` evenly, with no ragged last one."""
    extent = max(extent, 1)
    return round_up(ceiling(extent, ceiling(extent, max(largest, multiple))), multiple)


def power_of_two(least: int) -> int:
    """The smallest that is `least` or more."""
    return 1 << max(least - 1, 0).bit_length()
