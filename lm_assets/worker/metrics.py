"""What each task reports. These become a result's `metrics`, so a key is never renamed.

A key is not required where only some runs have it, or where a stored result may lack it.
"""

from typing import NotRequired, TypedDict


class Machine(TypedDict):
    device: str
    processes: int
    precision: str
    peak_memory_gb: float
    libraries: dict[str, str]
    fallbacks: NotRequired[dict[str, str]]


class InitialiseMetrics(TypedDict):
    parameters: int


class MergeMetrics(TypedDict):
    parameters: int
    logit_drift: float
    dtype: NotRequired[str]


class SvdMetrics(Machine):
    layers: int
    decompositions: int
    components: int
    tokens: int
    batches: int
    passes: int
    statistics_gb: float
    converged: NotRequired[int]
    lowest_cosine: NotRequired[float]


class ReferenceMetrics(TypedDict):
    sequences: int
    computed: int
    reused: int
    fallbacks: dict[str, str]


class HeldOut(TypedDict):
    prompt: str
    reference: str
    before: str | None
    after: str | None
    images: NotRequired[list[str]]
    """The SHA-256 of each of the prompt's images."""


class TrainingMetrics(Machine):
    """An objective's other figures are here too, as `train_NAME`, `val_NAME` and `base_val_NAME`."""

    steps: int
    first_loss: float
    train_loss: float
    tokens: int
    trained_tokens: int
    tokens_per_second: float
    trainable_parameters: int
    parameters_per_process: list[int]
    micro_batch_tokens: int
    memory_savings: NotRequired[list[str]]
    trackers: dict[str, str]
    computed_tokens: NotRequired[int]
    """The tokens that ran through the model. `tokens` counts a shared prefix once for each sequence."""
    learning_rate: NotRequired[float]
    """The rate that `auto` chose."""
    base_val_loss: NotRequired[float]
    val_loss: NotRequired[float]
    base_val_perplexity: NotRequired[float]
    val_perplexity: NotRequired[float]
    result_step: NotRequired[int]
    resumed_from_step: NotRequired[int]
    held_out: NotRequired[HeldOut]
    ranks: NotRequired[dict[str, int]]
    router_loss: NotRequired[float]
    """The last step's load-balancing loss, before its weight is applied."""
    unlearned_tokens: NotRequired[list[str]]
    """The tokens that end a reply, and that the base never learned."""
    trained_rows: NotRequired[list[str]]
    """The tokens whose rows of the embedding and the head are in the adapter."""


class PredictMetrics(TypedDict):
    examples: int
    computed: int
    fallbacks: NotRequired[dict[str, str]]


class HarnessMetrics(TypedDict):
    examples: int
    higher_is_better: bool
    scores: dict[str, list[float | None]]
    """Each score, with its standard error."""
