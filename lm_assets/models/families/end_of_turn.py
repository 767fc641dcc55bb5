"""Tells whether a base ever learned a token, from its rows of the embedding and the head."""

from typing import Any

import torch
from torch.nn.functional import cosine_similarity

# Rows that were never a target all get the same updates, and end up together. For `<|im_end|>`, the cosine
# to the nearest other row is 0.9996 in SmolLM2-135M, and 0.969 once that has been taught to chat.
_DUPLICATE = 0.99
_BLANK = 0.01
_ROWS_AT_ONCE = 8192


@torch.no_grad()
def unlearned(model: Any, tokens: list[int]) -> list[int]:
    """Those tokens whose row in the head is blank or duplicates another, or whose embedding is blank."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # A padding row is zero by design, and nothing that is scored follows a token that also pads.
    read = [token for token in tokens if token != getattr(embedding, "padding_idx", None)]
    return [
        token
        for token in tokens
        if _blank(head.weight, token)
        or _has_duplicate(head.weight, token)
        or (token in read and _blank(embedding.weight, token))
    ]


def _blank(rows: torch.Tensor, token: int) -> bool:
    """Whether the row is near zero, or near the mean, where a token that was added later starts."""
    row, mean = rows[token].float(), rows.mean(0).float()
    usual = (rows[:: 1 + len(rows) // _ROWS_AT_ONCE] - mean).norm(dim=1).median()
    return bool(min(row.norm(), (row - mean).norm()) < _BLANK * usual)


def _has_duplicate(rows: torch.Tensor, token: int) -> bool:
    mean = rows.mean(0).float()
    cosines = [cosine_similarity(part - mean, rows[token] - mean) for part in rows.split(_ROWS_AT_ONCE)]
    return int((torch.cat(cosines) > _DUPLICATE).sum()) > 1
