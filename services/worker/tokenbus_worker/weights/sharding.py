"""Naming the parts of stored matrices that one rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """One side of a matrix: its whole size, and the range that this rank holds."""

    size: int
    local: range

    def times(self, factor: int) -> "Shard":
        return Shard(self.size * factor, range(self.local.start * factor, self.local.stop * factor))


@dataclass(frozen=True)
class WeightSlice:
    """Some rows of a stored layer that has that many outputs."""

    name: str
    out_features: int
    rows: list[range]

    @classmethod
    def whole(cls, name: str, outputs: int) -> "WeightSlice":
        return cls(name, outputs, [range(outputs)])

    @classmethod
    def of(cls, name: str, *splits: Shard) -> "WeightSlice":
        """The layer's outputs are those splits, one after the other."""
        rows, start = [], 0
        for split in splits:
            rows.append(range(start + split.local.start, start + split.local.stop))
            start += split.size
        return cls(name, start, rows)
