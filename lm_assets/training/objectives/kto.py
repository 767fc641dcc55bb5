"""KTO: each answer is labelled good or bad alone, and is compared with a reference point."""

from collections import Counter
from collections.abc import Sequence

from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.mismatches import mismatched
from lm_assets.data.dataset.order import Budget
from lm_assets.data.tokenizing.sides import Side
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.training.objectives.objective import Splits, fetched_rows, rows_to_check
from lm_assets.training.objectives.preference import Preference
from lm_assets.training.objectives.reference import log_probabilities

_ROWS_COUNTED, _LOPSIDED = 2000, 1.5


class Kto(Preference):
    prefetches, neighbours = False, True

    def check_data(self, network: Network, budget: Budget, splits: Splits, log: Log) -> None:
        """Warns where one kind of label far outweighs the other."""
        examples, _ = splits
        sample = fetched_rows(network, examples, rows_to_check(examples, budget)[:_ROWS_COUNTED].tolist())
        counts = Counter(side for index in sample for side in {segment.side for segment in examples[index]})
        good, bad = counts[Side.CHOSEN], counts[Side.REJECTED]
        of_good, of_bad = good * self.settings.desirable_weight, bad * self.settings.undesirable_weight
        if max(of_good, of_bad) <= _LOPSIDED * min(of_good, of_bad):
            return
        remedy = "Add answers of the other kind."
        if good and bad:
            key, weight = ("undesirable", of_good / bad) if of_good > of_bad else ("desirable", of_bad / good)
            remedy = f"`objective.{key}_weight: {weight:.3g}` gives the two kinds equal weight."
        log(f"The labels are lopsided: {good / (good + bad):.0%} of the answers are good. {remedy}")

    def reference_ratios(self, network: Network, examples: Examples, indices: Sequence[int]) -> list[float]:
        assert self.reference
        if not (segments := [segment for index in indices for segment in mismatched(examples, index)]):
            return []
        scores = zip(segments, log_probabilities(network, segments), strict=True)
        return [score - self.reference[segment] for segment, score in scores]
