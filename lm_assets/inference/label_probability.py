"""How likely a model finds the label that it wrote."""

from typing import Any

from lm_assets.inference.sampling import Answer


def label_log_probability(answer: Answer, label: str | None, tokenizer: Any) -> float | None:
    """The log-probability of the label among the labels, after any thought. None if it gave no label."""
    if answer.stop is None or not label:
        return None
    starts = range(len(answer.tokens) - 1, 0, -1)
    first = next((at for at in starts if label in tokenizer.decode(answer.tokens[at:])), 0)
    return sum(answer.constrained_logprobs[first:])
