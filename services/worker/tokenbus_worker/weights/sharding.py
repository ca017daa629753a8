"""Naming the parts of stored matrices that one rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """One side of a matrix: its whole size, and the range that this rank holds."""

    size: int
    own: range

    def times(self, factor: int) -> "Split":
        return Split(self.size * factor, range(self.own.start * factor, self.own.stop * factor))


@dataclass(frozen=True)
class Part:
    """Some rows of a stored layer that has that many outputs."""

    name: str
    outputs: int
    rows: list[range]

    @classmethod
    def whole(cls, name: str, outputs: int) -> "Part":
        return cls(name, outputs, [range(outputs)])

    @classmethod
    def of(cls, name: str, *splits: Split) -> "Part":
        """The layer's outputs are those splits, one after the other."""
        rows, start = [], 0
        for split in splits:
            rows.append(range(start + split.own.start, start + split.own.stop))
            start += split.size
        return cls(name, start, rows)
