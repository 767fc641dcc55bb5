"""How a sweep drops its losers."""

from dataclasses import dataclass

from lm_assets.recipe.schema.section import Section


@dataclass(frozen=True)
class Halving(Section):
    """Successive halving: pauses a sweep's variants, and continues those with the lowest validation loss."""

    at: tuple[float, ...] = (0.15, 0.4)
    """The steps at which to pause, called rungs. A value below 1 is a share of each variant's run."""
    keep: tuple[int, ...] = ()
    """How many variants go on from each rung. Defaults to a quarter, then half each time, and at least 2."""

    def rungs(self, variants: int) -> list[tuple[float, int]]:
        """Each rung's place and how many go on from it. One that would drop none is left out."""
        keep = self.keep or [max(2, -(-variants // 2**rung)) for rung in range(2, len(self.at) + 2)]
        entering = [variants, *(min(kept, variants) for kept in keep)]
        return [(at, kept) for at, kept, count in zip(self.at, keep, entering, strict=False) if kept < count]
