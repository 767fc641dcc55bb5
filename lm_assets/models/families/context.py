"""How many tokens a model can take at once."""

from typing import Any

from lm_assets.errors import UserError

DEFAULT_MAX_LENGTH = 1024


def context_length(config: dict[str, Any]) -> int | None:
    config = config.get("text_config") or config
    keys = ("max_position_embeddings", "n_positions", "max_seq_len")
    return next((config[key] for key in keys if isinstance(config.get(key), int)), None)


def checked_length(wanted: int | None, config: dict[str, Any]) -> int:
    context = context_length(config)
    if wanted and context and wanted > context:
        raise UserError(
            f"data.max_length: {wanted:,} is beyond the model's context of {context:,} tokens; lower it."
        )
    return wanted or min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH)
