"""Every recipe key, with its type, default and meaning.

These are plain dataclasses so that a worker can use them without pydantic. The loader validates
them; `limits` and `__pydantic_config__` are inert until it does.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, Literal, Self, get_args, get_type_hints


def limits(default: Any, **bounds: float) -> Any:
    return field(default=default, metadata=bounds)


class Section:
    __pydantic_config__: ClassVar = {
        "extra": "forbid",
        "use_attribute_docstrings": True,
        "allow_inf_nan": False,
    }

    @classmethod
    def subsection(cls, key: str) -> "type[Section] | None":
        """The section that `key` holds, alone or in a list."""
        pending = [get_type_hints(cls).get(key)]
        while pending:
            hint = pending.pop()
            if isinstance(hint, type) and issubclass(hint, Section):
                return hint
            pending.extend(get_args(hint))
        return None

    @classmethod
    def keys(cls) -> list[str]:
        assert is_dataclass(cls)
        return [entry.name for entry in fields(cls)]

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Rebuilds a section that was validated before it was sent to a worker."""
        return cls(
            **{
                key: inner.from_json(value)
                if (inner := cls.subsection(key)) and isinstance(value, dict)
                else value
                for key, value in values.items()
            }
        )


@dataclass(frozen=True)
class Model(Section):
    """The model to start from."""

    name: str | None = None
    """A Hugging Face Hub id or a folder."""
    revision: str | None = None
    """A Hub branch, tag or commit. It is pinned to a commit when it is first built."""
    recipe: str | None = None
    """Start from this recipe's result, in place of `name`."""
    tokenizer: str | None = None
    """A Hub id or folder to take the tokenizer from, if not `name`."""
    init: Literal["pretrained", "random"] = "pretrained"
    """With `random`, only the config and tokenizer of `name` are used."""
    config: dict[str, Any] = field(default_factory=dict)
    """Overrides for a random model's config. A `model_type` starts from that architecture's defaults."""
    add_tokens: tuple[str, ...] = ()
    """Special tokens to add to the vocabulary. Their embeddings are trained."""
    quantize: Literal["none", "4bit"] = "none"
    """`4bit` holds the frozen weights as NF4 (QLoRA). Needs bitsandbytes."""
    trust_remote_code: bool = False
    """Runs the Python files that come with the model. Read them first, and set `revision`."""


@dataclass(frozen=True)
class Columns(Section):
    """Which fields hold what. Name a nested field with dots, as in `answers.0.text`."""

    text: str | None = None
    """A document to train on in full."""
    prompt: str | None = None
    """What the user says."""
    input: str | None = None
    """Context that follows the prompt."""
    completion: str | None = None
    """The answer to train on."""
    system: str | None = None
    """A system message."""
    history: str | None = None
    """Earlier [prompt, answer] pairs."""
    messages: str | None = None
    """A conversation, in OpenAI's or ShareGPT's form."""
    tools: str | None = None
    """The tools that a conversation may call."""


@dataclass(frozen=True)
class Source(Section):
    """Some files of records. A bare path is short for `{path: ...}`."""

    path: str
    """A file, folder or glob, or `hf://datasets/OWNER/NAME@COMMIT/GLOB`."""
    columns: Columns | None = None
    """Needed only where the fields are not recognised."""
    format: str | None = None
    """A built-in record format, or your own as `file.py:function`. Defaults to `data.format`."""
    weight: float = limits(1.0, gt=0, le=1000)
    """Below 1 trains on that share of the records; above 1 repeats them."""
    records: Literal["file", "paragraph", "line"] | None = None
    """What one record of a text file is. Defaults to `paragraph`, and for Markdown to `file`."""
    encoding: str | None = None
    """The encoding of a file that is not Unicode, such as `cp1252`."""
    sheet: str | None = None
    """The worksheet to read, where a workbook has several."""


@dataclass(frozen=True)
class Data(Section):
    """What to train on."""

    sources: tuple[Source, ...] = field(metadata={"min_length": 1})
    """The training data."""
    validation: int | float | tuple[Source, ...] = 0.05
    """A share, a row count or a list of sources; 0 for none."""
    max_length: int | None = limits(None, ge=2)
    """Tokens in an example or block. Defaults to 1024, or the model's context if that is shorter."""
    format: str | None = None
    """The record format of sources that name none."""
    template: str | None = None
    """A built-in chat template or a Jinja file. Defaults to the tokenizer's own, else `default`."""
    train_on: Literal["assistant", "last_turn", "all"] = "assistant"
    """Which tokens of a conversation are targets."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    """What happens to a conversation longer than `max_length`."""
    packing: Literal["blocks", "windows"] = "blocks"
    """Text is joined and cut into full blocks, or each document is cut into windows of its own."""
    min_window: int = limits(2, ge=2)
    """Shorter windows are left out."""
    attention: Literal["document", "block"] = "document"
    """With `block`, documents in one block attend to those before them."""
    bos: Literal["auto", "always", "never"] = "auto"
    """Whether a document starts with BOS. `auto` follows the tokenizer."""
    separator: str = "eos"
    """The token that ends a document: `eos`, `bos` or the token itself."""
    allow_bad_rows: float = limits(0.0, ge=0, le=1)
    """The share of a file's rows that may be rejected without stopping the build."""
    deduplicate: Literal["none", "exact", "near"] = "none"
    """Removes repeated records, across files."""
    min_tokens: int | None = limits(None, ge=1)
    """Removes records with fewer tokens."""
    max_tokens: int | None = limits(None, ge=1)
    """Removes records with more tokens, counted before truncation."""
    exclude: tuple[Source, ...] = ()
    """Evaluation sets. Records that overlap them are removed."""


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
    whiten: bool = False
    """Divides each component by the root of its singular value."""
    scale_by_singular_values: bool = False
    """Multiplies each component by its singular value over the largest."""
    init_components: int | None = limits(None, ge=1)
    """Copies only this many components into each layer; other rows stay random."""
    label_mask: bool = False
    """Looks only at the positions that are trained on."""
    tokens: int = limits(40960, ge=2)
    """The pass ends once it has seen this many tokens, or all the data."""
    batch_size: int = limits(16, ge=1)
    """Examples between looks at the budget and at convergence."""
    convergence: float | None = limits(None, gt=0, le=1)
    """A layer is done once its leading components keep this cosine from one batch to the next."""
    min_batches: int = limits(1, ge=1)
    """No layer counts as converged until more batches than this have been seen."""
    seed: int = limits(0, ge=0, lt=2**63)
    """Chooses the examples of the pass."""
    memory_gb: float = limits(4.0, gt=0)
    """The budget for the pass's statistics. Layers are taken in groups that fit it."""
    file: str | None = None
    """A `*_svd.bin` file to take components and ranks from, in place of the pass."""


@dataclass(frozen=True)
class AdaLora(Section):
    """AdaLoRA's pruning schedule. `adapter.rank` is the average rank at the end."""

    initial_rank: int | None = limits(None, ge=1)
    """Defaults to 1.5 times `rank`."""
    warmup_steps: int | None = limits(None, ge=0)
    """Steps before pruning starts. Defaults to a quarter of `final_steps`."""
    final_steps: int | None = limits(None, ge=0)
    """Steps after pruning ends. Defaults to a tenth of the run."""
    interval: int = limits(10, ge=1)
    """Steps between prunings."""
    orthogonality: float = limits(0.1, ge=0)
    """The weight of the orthogonality penalty."""


@dataclass(frozen=True)
class Adapter(Section):
    """The adapter to train."""

    type: Literal["lora", "rslora", "dora", "adalora"] = "lora"
    """The kind of adapter."""
    rank: int = limits(16, ge=1)
    """The rank, or the average rank where it is redistributed."""
    alpha: float = limits(16.0, gt=0)
    """The update is scaled by alpha over rank; for rsLoRA, over its root."""
    dropout: float = limits(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    init: Literal["eva", "default", "gaussian", "olora", "pissa", "loftq"] | None = None
    """Defaults to `eva`; for AdaLoRA, to `default`."""
    niter: int | None = limits(None, ge=1)
    """For PiSSA: iterations of a fast SVD, in place of the exact one."""
    targets: tuple[str, ...] = ()
    """Layers to adapt, by dotted suffix. Defaults to every linear layer but the output head."""
    ignore: tuple[str, ...] = ()
    """Layers to take out of the targets, by dotted suffix."""
    also_train: tuple[str, ...] = ()
    """Modules to train in full and save with the adapter, by dotted suffix."""
    eva: Eva = Eva()
    adalora: AdaLora = AdaLora()

    @property
    def initialisation(self) -> str:
        return self.init or ("default" if self.type == "adalora" else "eva")

    @property
    def redistributes(self) -> bool:
        return self.initialisation == "eva" if self.eva.redistribute is None else self.eva.redistribute

    @property
    def uses_svd(self) -> bool:
        return self.initialisation == "eva" or self.redistributes

    @property
    def max_rank(self) -> int:
        return round(self.eva.rho * self.rank) if self.redistributes else self.rank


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
    batch_size: int = limits(16, ge=1)
    """Examples or blocks in a step, over all processes."""
    drop_last: bool = False
    """Leaves out the short last step of a budget in epochs."""
    learning_rate: float | None = limits(None, gt=0)
    """The peak rate. Defaults to 5e-4 for an adapter, else 5e-5."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The rate after warmup."""
    min_learning_rate: float = limits(0.0, ge=0)
    """The floor that the rate decays to."""
    warmup: float = limits(0.03, ge=0)
    """Steps of linear warmup, or below 1 a share of the run."""
    optimizer: Literal["adamw", "adamw_8bit", "galore"] = "adamw"
    """`adamw_8bit` needs the bitsandbytes extra, and `galore` the galore extra."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam's decay rates."""
    weight_decay: float = limits(0.0, ge=0)
    """Applies to matrices, not to biases and norms."""
    max_grad_norm: float = limits(1.0, ge=0)
    """Gradients are clipped to this norm; 0 turns that off."""
    galore: Galore = Galore()
    seed: int = limits(0, ge=0, lt=2**63)
    """Seeds the initialisation, the order of examples and dropout."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the device computes it natively."""
    processes: int = limits(1, ge=1)
    """Processes that share each step's examples. On GPUs, each takes one."""
    sharding: Literal["none", "fsdp"] = "none"
    """`fsdp` also spreads the blocks' weights, gradients and optimizer state over the processes."""
    micro_batch_tokens: int | None = limits(None, ge=1)
    """Tokens in one forward pass. Lower it to save memory. Defaults to 1024, and on a GPU to what fits."""
    gradient_checkpointing: bool = False
    """Recomputes activations, to save memory."""
    checkpoint_every: float = limits(50, gt=0)
    """Steps between checkpoints, or below 1 a share of the run."""
    keep_checkpoints: int | Literal["all"] = 0
    """How many of the newest checkpoints outlive the run."""
    validate_every: float | None = limits(None, gt=0)
    """Steps between validations, or below 1 a share of the run. The start and end are always validated."""
    keep_best: bool = False
    """The result is the weights with the lowest validation loss, not the last ones."""
    patience: int | None = limits(None, ge=1)
    """Stops after this many validations in a row without a new lowest loss."""


@dataclass(frozen=True)
class Tracking(Section):
    """Where metrics go while a run trains. None of this affects the result."""

    trackers: tuple[Literal["wandb", "tensorboard"], ...] = ()
    """The trackers to report to."""
    every: int = limits(1, ge=1)
    """Steps between reports."""
    project: str = "lm_assets"
    """The Weights & Biases project."""


@dataclass(frozen=True)
class Evaluation(Section):
    """One way to score the trained model beside its base."""

    name: str | None = None
    """Names its scores, checks and file of predictions. Defaults to the source's or the task's name."""
    source: Source | None = None
    """The rows to score. Defaults to the validation split."""
    metric: Literal["loss", "exact_match", "gsm8k", "math", "multiple_choice"] = "loss"
    """`loss` also gives perplexity, and the others give accuracy."""
    task: str | None = None
    """A task of lm-evaluation-harness, or your own YAML file for it, in place of `source` and `metric`."""
    shots: int | None = limits(None, ge=0)
    """Solved examples that come before each of the task's questions."""
    limit: int | None = limits(None, ge=1)
    """Scores only the first rows."""
    prompt: str | None = None
    """Words around each question, which stands in for `{question}`."""
    cue: str = ""
    """The start of the reply, which the model continues."""
    max_new_tokens: int | None = limits(None, ge=1)
    """Defaults to 64 for `exact_match`, 512 for `gsm8k` and 2048 for `math`."""
    choices: str | None = None
    """The field that lists a question's choices, where it is not recognised."""
    at_least: float | None = None
    """Nothing is exported if the score is below this."""
    at_most: float | None = None
    """Nothing is exported if the score is above this."""
    no_worse_than_base: bool = False
    """Nothing is exported if the base scores better."""

    @property
    def label(self) -> str:
        named = self.task or (self.source.path if self.source else "validation")
        stem = named.rstrip("/").rpartition("/")[2].partition(".")[0]
        return "_".join(re.findall("[A-Za-z0-9]+", self.name or stem))[:100] or self.metric


@dataclass(frozen=True)
class Gguf(Section):
    """The export for llama.cpp and Ollama."""

    quantize: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m"] = "q8_0"
    """The number format of the weights."""


@dataclass(frozen=True)
class Hub(Section):
    """An upload to the Hugging Face Hub. The token comes from `hf auth login`, or from HF_TOKEN."""

    repo: str
    """The repository, as `OWNER/NAME`. It is created if it must be."""
    private: bool = True
    """An existing repository that is otherwise is refused."""
    asset: (
        Literal["lora_adapter", "serving_adapter", "trained_model", "merged_model", "gguf_model"] | None
    ) = None
    """What to upload. Defaults to the plain transformers model."""
    checkpoints: bool = False
    """Also uploads the checkpoints that `train.keep_checkpoints` kept."""


@dataclass(frozen=True)
class Recipe(Section):
    """An lm_assets recipe."""

    model: Model
    data: Data
    adapter: Adapter | None = Adapter()
    """`null` trains every weight."""
    train: Train = Train()
    tracking: Tracking = Tracking()
    evaluation: tuple[Evaluation, ...] = ()
    """How the result is scored. Defaults to the loss on the validation split."""
    gguf: Gguf = Gguf()
    hub: Hub | None = None
    """Gives the recipe a `hub_upload` asset."""
    sweep: dict[str, Any] = field(default_factory=dict)
    """Dotted keys, each with a list of values. Every combination becomes a variant, with its own assets."""
    retrain: bool = False
    """Lets the sensor retrain when the data changes. Otherwise the model only shows as stale."""
    extends: str | None = None
    """A preset or another recipe, whose settings this one overrides."""
    version: Literal[1] = 1
    """The version of the recipe format."""

    @property
    def result_asset(self) -> str:
        return "lora_adapter" if self.adapter else "trained_model"

    @property
    def evaluations(self) -> tuple[Evaluation, ...]:
        return self.evaluation or ((Evaluation(),) if self.data.validation else ())

    @property
    def has_thresholds(self) -> bool:
        return any(e.no_worse_than_base or {e.at_least, e.at_most} != {None} for e in self.evaluation)
