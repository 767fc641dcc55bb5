"""How to train."""

from dataclasses import dataclass
from typing import Literal

from lm_assets.recipe.schema.section import Section, limits


@dataclass(frozen=True)
class Galore(Section):
    """GaLore's projection of the gradients of linear layers, the output head aside."""

    rank: int = limits(64, ge=1)
    """The rank of the projection."""
    update_gap: int = limits(100, ge=1)
    """Steps between new projections."""
    scale: float = limits(0.1, gt=0)
    """The scale of projected updates."""


@dataclass(frozen=True)
class Train(Section):
    """How to train. Give one of `steps`, `epochs` and `tokens`; the default is one epoch."""

    steps: int | None = limits(None, ge=1)
    """A budget in optimizer steps."""
    epochs: float | None = limits(None, gt=0)
    """A budget in passes over the training set."""
    tokens: int | None = limits(None, ge=1)
    """A budget in tokens, rounded down to whole steps."""
    stop_at_step: int | None = limits(None, ge=1)
    """The result is the weights after this step. Where its checkpoint was kept, nothing is trained."""
    batch_size: int = limits(16, ge=1)
    """Examples, pairs or blocks in a step, over all processes."""
    drop_last: bool = False
    """With a budget in epochs, skips the last step if it has less than a full batch."""
    learning_rate: float | Literal["auto"] | None = None
    """The peak learning rate, or `auto` to choose it from the model and the run. An adapter that learns to
    use tools also defaults to `auto`. Elsewhere, `sft` and `distill` get 5e-4 with an adapter and 5e-5
    without, and other objectives less."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The rate after warmup. `wsd` (warmup, stable, decay) lets a longer run carry on from this one."""
    decay: float = limits(0.1, gt=0)
    """How many final steps `wsd` lowers the rate over. A value below 1 is a share of the run."""
    min_learning_rate: float = limits(0.0, ge=0)
    """The floor that the rate decays to."""
    warmup: float = limits(0.03, ge=0)
    """Steps of linear warmup. A value below 1 is a share of the run. With `wsd`, it defaults to 10 steps."""
    optimizer: Literal["adamw", "adamw_8bit", "galore", "muon"] = "adamw"
    """`adamw_8bit` needs the bitsandbytes extra, and `galore` the galore extra. `muon` needs none."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam's decay rates. The first is also Muon's momentum."""
    weight_decay: float = limits(0.0, ge=0)
    """Applies to matrices, not to biases and norms."""
    max_grad_norm: float = limits(1.0, ge=0)
    """Gradients are clipped to this norm; 0 turns that off."""
    galore: Galore = Galore()
    seed: int = limits(0, ge=0, lt=2**63)
    """Seeds the initialisation, the order of examples and dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the device has it, fp16 on a T4 or V100, and else fp32. fp16 scales the loss."""
    processes: int = limits(1, ge=1)
    """Processes that share each step's examples. On GPUs, each takes one."""
    sharding: Literal["none", "fsdp"] = "none"
    """`fsdp` also spreads the blocks' weights, gradients and optimizer state over the processes."""
    memory_gb: float | None = limits(None, gt=0)
    """The most memory that the run may use, on each GPU or on the CPU. By default, what is free."""
    micro_batch_tokens: int | None = limits(None, ge=1)
    """Tokens computed at once. By default it is what fits, up to 16,384 on a GPU and 1,024 on a CPU."""
    gradient_checkpointing: bool = False
    """Always recomputes every block. By default, only as many are recomputed as memory needs."""
    checkpoint_every: float = limits(50, gt=0)
    """Steps between checkpoints. A value below 1 is a share of the run."""
    keep_checkpoints: int | Literal["all"] = 0
    """How many of the newest checkpoints to keep after the run, besides one that a longer run could use."""
    validate_every: float | None = limits(None, gt=0)
    """Steps between validations. A value below 1 is a share of the run. Validation always runs before and
    after training."""
    keep_best: bool = False
    """The result is the weights with the lowest validation loss, not the last ones."""
    patience: int | None = limits(None, ge=1)
    """Stops after this many validations in a row without a new lowest loss."""

    @property
    def rate_goes_by_length(self) -> bool:
        """Whether every rate after the warmup depends on how long the run is."""
        return self.schedule in ("cosine", "linear")

    @property
    def ends_with_best(self) -> bool:
        return self.keep_best and not self.stop_at_step


@dataclass(frozen=True)
class Tracking(Section):
    """Where metrics go while a run trains. None of this affects the result."""

    trackers: tuple[Literal["wandb", "tensorboard"], ...] = ()
    """The trackers to report to."""
    every: int = limits(1, ge=1)
    """Steps between reports."""
    project: str = "lm_assets"
    """The Weights & Biases project."""
