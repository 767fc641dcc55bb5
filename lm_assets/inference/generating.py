"""Greedy answers, and the tokens that end one."""

from itertools import takewhile
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig

from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.errors import UserError, first_line


class CannotGenerate(UserError):
    """The model's own decoding fails, as it does for some architectures' caches."""


def end_of_turn(tokenizer: Any) -> list[int]:
    """The tokens that the chat template ends a reply or a tool call with."""
    return tokenizer.convert_tokens_to_ids(ChatTemplate.of(tokenizer).stops)


def stop_tokens(model: Any, tokenizer: Any, conversations: bool) -> list[int]:
    own = model.generation_config.eos_token_id
    stops = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    stops += end_of_turn(tokenizer) if conversations else []
    return [stop for stop in dict.fromkeys(stops) if stop is not None]


def generation_config(model: Any, tokenizer: Any, conversations: bool) -> Any:
    """The model's own, made to stop also at the token that ends a turn in training."""
    config = GenerationConfig.from_dict(model.generation_config.to_dict())
    config.eos_token_id = stop_tokens(model, tokenizer, conversations)
    config._from_model_config = False
    return config


# Not cuDNN's attention, which would build a kernel for each new length, and so for each token.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
@torch.no_grad()
def greedy_batch(
    model: Any, prompts: list[list[int]], room: int, stops: list[int], streamer: Any = None
) -> list[list[int]]:
    """Each answer, up to its stop token."""
    width = max(map(len, prompts))
    ids = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    try:
        written = model.eval().generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=room,
            use_cache=True,
            eos_token_id=stops,
            pad_token_id=stops[0],
            streamer=streamer,
            # A model's own defaults may sample, or punish repeats.
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
        )
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise CannotGenerate(f"transformers cannot generate with this model ({first_line(error)})") from error
    return [list(takewhile(lambda token: token not in stops, row[width:])) for row in written.tolist()]
