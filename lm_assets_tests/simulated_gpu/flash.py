"""Variable-length flash attention in plain arithmetic, behind torch's own `varlen_attn`.

The checks are those of FlashAttention 2's `flash_api.cpp`, and those whose failure it would not notice.
"""

from itertools import pairwise

import torch


class FlashAttention:
    def __init__(self, gpu):
        self.gpu = gpu

    def forward(self, query, key, value, query_edges, key_edges, *rest, seqused_k=None, **options):
        most_queries, most_keys, dropout, causal, _ = rest
        self._require(not dropout, "no dropout, in this simulation")
        if (table := options.get("block_table")) is not None:
            self._require(key.shape[1] % 256 == 0, "pages of a multiple of 256 tokens")
            self._require(table.dtype == torch.int32, "a block table in int32")
            key_edges = torch.arange(len(table) + 1, dtype=torch.int32) * table.shape[1] * key.shape[1]
            key, value = (pages[table].flatten(0, 2) for pages in (key, value))
        spans = self._spans(query, key, value, query_edges, key_edges, most_queries, most_keys, seqused_k)
        output = torch.empty_like(query)
        log_sums = torch.empty(query.shape[1], len(query), dtype=torch.float32)
        for queries, keys in spans:
            scores = _scores(query[queries], key[keys], causal, options)
            output[queries] = (scores.softmax(-1) @ _by_head(value[keys], query)).transpose(0, 1)
            log_sums[:, queries] = scores.logsumexp(-1)
        return output, log_sums, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)

    def backward(self, gradient, query, key, value, output, log_sums, *rest, **options):
        *layout, _, causal, _, _ = rest
        self._require(gradient.dtype == query.dtype, "a gradient in the format of the queries")
        self._require(torch.are_deterministic_algorithms_enabled(), "deterministic mode, to be repeatable")
        self.gpu.flash_calls.append(tuple(edges.diff().tolist() for edges in layout[:2]))
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        for queries, keys in self._spans(query, key, value, *layout):
            weights = (_scores(query[queries], key[keys], causal, options) - log_sums[:, queries, None]).exp()
            outer, mixed, asking = (_by_head(part[queries], query) for part in (gradient, output, query))
            grad_weights = outer @ _by_head(value[keys], query).mT
            grad_scores = weights * (grad_weights - (outer * mixed).sum(-1, True)) * _scale(query, options)
            grad_query[queries] = (grad_scores @ _by_head(key[keys], query)).transpose(0, 1)
            for total, part in ((grad_key, grad_scores.mT @ asking), (grad_value, weights.mT @ outer)):
                total[keys] = part.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
        return grad_query, grad_key, grad_value

    def _spans(self, query, key, value, query_edges, key_edges, most_queries, most_keys, used=None):
        """Each sequence's queries and keys."""
        require, width = self._require, query.shape[-1]
        require(self.gpu.card.from_ampere, "a card from Ampere on")
        require(query.dtype in (torch.float16, torch.bfloat16), "fp16 or bf16")
        require(query.dtype == key.dtype == value.dtype, "one number format")
        require(all(part.stride(-1) == 1 for part in (query, key, value)), "a contiguous last dimension")
        require(width % 8 == 0 and width <= 256, "a head width that is a multiple of 8, up to 256")
        require(key.shape == value.shape and key.shape[-1] == width, "heads of one width")
        require(query_edges.dtype == key_edges.dtype == torch.int32, "edges in int32")
        require(query_edges.is_contiguous() and key_edges.is_contiguous(), "contiguous edges")
        require(len(query_edges) == len(key_edges), "as many sequences of keys as of queries")
        require(query_edges[0] == 0 and query_edges[-1] == len(query), "edges that cover the queries")
        require(
            used is not None or (key_edges[0], key_edges[-1]) == (0, len(key)), "edges that cover the keys"
        )
        reaches = key_edges.diff() if used is None else used
        require(
            most_queries >= query_edges.diff().max() and most_keys >= reaches.max(), "the longest lengths"
        )
        spans = zip(pairwise(query_edges.tolist()), key_edges.tolist(), reaches.tolist(), strict=False)
        return [(slice(*queries), slice(start, start + reach)) for queries, start, reach in spans]

    def _require(self, holds, what):
        if not holds:
            self.gpu.refuse(f"flash attention needs {what}")


def _by_head(part, query):
    """As (heads of the queries, tokens, width), in fp32."""
    return part.float().transpose(0, 1).repeat_interleave(query.shape[1] // part.shape[1], 0)


def _scale(query, options):
    return options.get("scale") or query.shape[-1] ** -0.5


def _scores(query, key, causal, options):
    """The last query is aligned with the last key."""
    behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    left, right = (options.get(f"window_size_{side}", -1) for side in ("left", "right"))
    right = 0 if causal else right
    hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
    scores = _by_head(query, query) @ _by_head(key, query).mT * _scale(query, options)
    return scores.masked_fill_(hidden, -torch.inf)
