"""The tokens that end an answer."""

from typing import Any

from transformers import GenerationConfig

from lm_assets.data.tokenizing.chat_template import ChatTemplate


def end_of_turn(tokenizer: Any) -> list[int]:
    """The tokens that the chat template ends a reply or a tool call with."""
    return tokenizer.convert_tokens_to_ids(ChatTemplate.of(tokenizer).stops)


def stop_tokens(model: Any, tokenizer: Any, conversations: bool) -> list[int]:
    return configured_stops(model.generation_config, tokenizer, conversations)


def configured_stops(config: Any, tokenizer: Any, conversations: bool) -> list[int]:
    """The stop tokens of a model with this generation config."""
    configured = config.eos_token_id
    stops = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    stops += end_of_turn(tokenizer) if conversations else []
    return [stop for stop in dict.fromkeys(stops) if stop is not None]


def generation_config(model: Any, tokenizer: Any, conversations: bool) -> Any:
    """The model's generation config, made to stop also at the token that ends a turn in training."""
    config = GenerationConfig.from_dict(model.generation_config.to_dict())
    config.eos_token_id = stop_tokens(model, tokenizer, conversations)
    config._from_model_config = False
    return config
