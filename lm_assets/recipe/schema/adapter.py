"""The adapter."""

from dataclasses import dataclass
from typing import Literal

from lm_assets.recipe.schema.named_model import NamedModel
from lm_assets.recipe.schema.section import Section, limits


@dataclass(frozen=True)
class Eva(Section):
    """Explained Variance Adaptation."""

    rho: float = limits(2.0, ge=1)
    """A layer's rank may grow to `rho` times `rank`."""
    metric: Literal["ratio", "raw", "sum", "max"] = "ratio"
    """How components of different layers are compared."""
    redistribute: bool | None = None
    """Moves rank between layers. Defaults to true with `init: eva`, and works with other inits too."""
    alpha_scaling: Literal["proportional", "constant"] = "proportional"
    """`proportional` gives every layer the same scale; `constant` gives every layer the same alpha."""
    precondition: bool = False
    """Trains each A as if its layer's input were whitened, which needs fewer tokens. The result is still a
    plain adapter."""
    whiten: bool = False
    """Divides each component by the square root of its singular value."""
    scale_by_singular_values: bool = False
    """Multiplies each component by the ratio of its singular value to the largest one."""
    init_components: int | None = limits(None, ge=1)
    """Copies only this many components into each layer; other rows stay random."""
    label_mask: bool = False
    """Looks only at the positions that are trained on."""
    tokens: int = limits(40960, ge=2)
    """The pass ends once it has seen this many tokens, or all the data."""
    batch_size: int = limits(16, ge=1)
    """Examples in each batch of the pass. `tokens` and `convergence` are checked after each batch."""
    convergence: float | None = limits(None, gt=0, le=1)
    """A layer has converged once its leading components in successive batches have this cosine."""
    min_batches: int = limits(1, ge=1)
    """No layer counts as converged until more batches than this have been seen."""
    seed: int = limits(0, ge=0, lt=2**63)
    """Seeds the choice of examples for the pass."""
    memory_gb: float = limits(4.0, gt=0)
    """The budget for the pass's statistics. Layers are taken in groups that fit it."""
    file: str | None = None
    """A `*_svd.bin` file to take components and ranks from, in place of the pass."""


@dataclass(frozen=True)
class AdaLora(Section):
    """AdaLoRA's pruning schedule. `adapter.rank` is the average rank at the end."""

    initial_rank: int | None = limits(None, ge=1)
    """The rank before pruning. Defaults to 1.5 times `rank`."""
    warmup_steps: int | None = limits(None, ge=0)
    """Steps before pruning starts. Defaults to a quarter of `final_steps`."""
    final_steps: int | None = limits(None, ge=0)
    """Steps after pruning ends. Defaults to a tenth of the run."""
    interval: int = limits(10, ge=1)
    """Steps between prunings."""
    orthogonality: float = limits(0.1, ge=0)
    """The weight of the orthogonality penalty."""

    def phases(self, steps: int) -> tuple[int, int]:
        """The steps before pruning, and after it."""
        final = steps // 10 if self.final_steps is None else self.final_steps
        return final // 4 if self.warmup_steps is None else self.warmup_steps, final


@dataclass(frozen=True)
class Adapter(Section):
    """The adapter to train."""

    start_from: NamedModel | None = None
    """A peft adapter to train further: a folder, a Hub id or `{recipe: NAME}`. Its own config sets the rank,
    the type and the targets."""
    type: Literal["lora", "rslora", "dora", "adalora"] = "lora"
    """The kind of adapter."""
    rank: int = limits(16, ge=1)
    """The rank, or the average rank where it is redistributed."""
    alpha: float = limits(16.0, gt=0)
    """The update is scaled by alpha / rank, or for rsLoRA by alpha / sqrt(rank)."""
    dropout: float = limits(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    lora_plus: float = limits(1.0, gt=0)
    """LoRA+: each B's learning rate is this many times `train.learning_rate`."""
    init: Literal["eva", "default", "gaussian", "olora", "pissa", "loftq"] | None = None
    """How the adapter is initialised. Defaults to `eva`; for AdaLoRA, to `default`, which is peft's."""
    niter: int | None = limits(None, ge=1)
    """For PiSSA: iterations of a fast SVD, in place of the exact one."""
    targets: tuple[str, ...] = ()
    """Layers to adapt, by dotted suffix. Defaults to `all-linear`: experts too, but not the output head."""
    ignore: tuple[str, ...] = ()
    """Layers, or modules that hold layers, to take out of the targets, by dotted suffix."""
    also_train: tuple[str, ...] = ()
    """Modules to train in full and save with the adapter, by dotted suffix."""
    train_end_of_turn: bool | Literal["auto"] = "auto"
    """Trains the embedding of the end-of-turn token. `auto` does so if the base never learned that token."""
    eva: Eva = Eva()
    adalora: AdaLora = AdaLora()

    def __post_init__(self) -> None:
        if "all-linear" in self.targets:  # peft's word for the default.
            object.__setattr__(self, "targets", ())
        for key in self.form_keys() if self.start_from else ():  # What is inherited for these lies idle.
            object.__setattr__(self, key, False if key == "train_end_of_turn" else getattr(Adapter, key))

    @classmethod
    def form_keys(cls) -> list[str]:
        """Those that an existing adapter has settled."""
        return [key for key in cls.keys() if key not in ("start_from", "dropout", "lora_plus")]  # noqa: SIM118

    @property
    def initialisation(self) -> str:
        return self.init or ("default" if self.type == "adalora" or self.start_from else "eva")

    @property
    def redistributes(self) -> bool:
        return self.initialisation == "eva" if self.eva.redistribute is None else self.eva.redistribute

    @property
    def uses_svd(self) -> bool:
        return self.initialisation == "eva" or self.redistributes

    @property
    def can_precondition(self) -> bool:
        eva = self.eva
        return self.initialisation == "eva" and not (eva.file or eva.whiten or eva.scale_by_singular_values)

    @property
    def max_rank(self) -> int:
        return round(self.eva.rho * self.rank) if self.redistributes else self.rank

    @property
    def stored_components(self) -> int:
        """How many EVA's pass keeps for each layer. It is rounded up, so that other ranks share a pass."""
        return -(-self.max_rank // 128) * 128
