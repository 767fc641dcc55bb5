"""What to train on."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lm_assets.recipe.schema.section import Section, limits
from lm_assets.recipe.schema.source import Source


@dataclass(frozen=True)
class Data(Section):
    """What to train on."""

    sources: tuple[Source, ...] = field(metadata={"min_length": 1})
    """The training data."""
    validation: int | float | Literal["auto"] | tuple[Source, ...] = "auto"
    """A share, a row count or a list of sources; 0 for none. `auto` is 5%, but at most 200 rows."""
    split_by: Literal["row", "prompt"] = "prompt"
    """What keeps held-out rows apart from training rows. With `prompt`, no prompt is on both sides."""
    limit: int | None = limits(None, ge=1)
    """Reads only this many rows of each training file, for a quick try."""
    max_length: int | None = limits(None, ge=2)
    """Cuts conversations to this many tokens, and is the length of a block of text. Without it, a
    conversation may fill the model's context, and a block has 1024 tokens or the context if that is less."""
    format: str | None = None
    """The record format of sources that name none."""
    template: str | None = None
    """A built-in chat template, a Jinja file or a model. Defaults to the tokenizer's own, else `default`."""
    template_variables: dict[str, Any] | None = None
    """Values for the chat template, such as `enable_thinking: false`. They are saved as its defaults."""
    template_date: str | None = None
    """The date that a chat template always writes as today's. Without it, training and evaluation have
    2025-01-01, and the saved template writes the real date."""
    system: str | None = None
    """The system message of conversations that have none. It is saved as the chat template's default."""
    allow_dropping: tuple[
        Literal["reasoning", "system", "tools", "call_text", "tool_calls", "tool_results"], ...
    ] = ()
    """The parts of a row to drop if the chat template cannot express them. Otherwise the row is rejected."""
    special_tokens: Literal["auto", "tokens", "text"] = "auto"
    """Whether text that spells a special token becomes that token. With `auto` it does, unless it is in a
    message and would open or end a turn."""
    train_on: Literal["assistant", "last_turn", "all"] = "assistant"
    """Which tokens of a conversation are targets."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    """What happens to a conversation longer than `max_length`. Without that key none is truncated, and one
    beyond the model's context is a bad row."""
    packing: Literal["blocks", "windows"] = "blocks"
    """Text is joined and cut into full blocks, or each document is cut into windows of its own."""
    min_window: int = limits(2, ge=2)
    """With `packing: windows`, windows with fewer tokens than this are left out."""
    attention: Literal["document", "block"] = "document"
    """With `block`, documents in one block attend to those before them."""
    bos: Literal["auto", "always", "never"] = "auto"
    """Whether a document starts with BOS. `auto` follows the tokenizer."""
    separator: str = "eos"
    """The token that ends a document: `eos`, `bos` or the token itself."""
    allow_bad_rows: float = limits(0.0, ge=0, le=1)
    """The share of a file's rows that may be rejected without stopping the build."""
    credentials: Literal["redact", "keep"] = "redact"
    """Whether API keys, private keys and passwords in URLs are replaced by a placeholder."""
    redact: tuple[Literal["email", "phone", "card", "iban"], ...] = ()
    """The kinds of personal data to mask. The others are only counted."""
    deduplicate: Literal["none", "exact", "near"] = "none"
    """Removes repeated records, across files."""
    min_tokens: int | None = limits(None, ge=1)
    """Removes records with fewer tokens."""
    max_tokens: int | None = limits(None, ge=1)
    """Removes records with more tokens, counted before truncation."""
    exclude: tuple[Source, ...] = ()
    """Evaluation sets. Records that overlap them are removed."""
    leave_out: tuple[str, ...] = ()
    """Training rows to remove, each by the `id` that `suspects` or `why` gives it. The validation split stays
    as it is."""

    @property
    def listed(self) -> dict[str, Source]:
        """Every source, by its key."""
        held_out = self.validation if isinstance(self.validation, tuple) else ()
        lists = {"sources": self.sources, "validation": held_out, "exclude": self.exclude}
        return {f"data.{key}.{at}": source for key, group in lists.items() for at, source in enumerate(group)}

    @property
    def taught(self) -> dict[str, Source]:
        """The sources that a teacher answers, by their keys."""
        return {key: source for key, source in self.listed.items() if source.answered_by}
