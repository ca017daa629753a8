"""Units, integer division and rounding, for sizes of blocks, tiles and buffers."""

GIB = 1 << 30


def cdiv(dividend: int, divisor: int) -> int:
    """Division that rounds up."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
