"""Writes answers in one running batch, which they join as memory allows and leave as they finish."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from lm_assets.inference import paged_attention
from lm_assets.inference.batch_limits import HEADROOM, BatchLimits
from lm_assets.inference.kv_cache import PAGE, Pool, Span, page_count
from lm_assets.inference.paged_attention import Decode, Piece, Prefill
from lm_assets.inference.prefix_cache import PrefixCache
from lm_assets.inference.prompt_images import PromptImages, PromptPart, pass_inputs
from lm_assets.inference.sampling import Advance, Answer, Arrivals, BeforePass, Request
from lm_assets.models.batching.batches import idle_batch
from lm_assets.models.batching.uploading import upload
from lm_assets.models.network import Head, Network

Running = dict[Answer, tuple[Span, Span]]
"""Answers in the order in which they started. Each has the spans of its prompt and of its tokens."""
Pending = deque[tuple[Piece, list[int], Request]]
"""Pieces that are yet to be computed, each with the tokens of its whole span."""


class ContinuousBatch:
    """Generates from a model that can be packed. Answers to one prompt must be next to each other.

    An answer that already has tokens carries on from them.
    """

    def __init__(
        self,
        network: Network,
        before_pass: BeforePass,
        advance: Advance,
        limits: BatchLimits,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.network, self.before_pass, self.advance, self.limits = network, before_pass, advance, limits
        self.prefixes = prefixes
        self.running: Running = {}
        self.prefilling = 0
        """The tokens in the current pass, if that is over prompts."""
        self._waiting: deque[list[Answer]] = deque()
        # Each page of a pool is multiplied by equally many queries, so shared prompts have a second pool.
        self._private, self._shared = Pool(network.device), Pool(network.device)
        self._blank = idle_batch(True, network.device)

    def write(self, answers: list[Answer], arrivals: Arrivals = list) -> None:
        decoder, waiting = self.network.decoder, self._waiting
        attention = decoder.config._attn_implementation
        decoder.set_attn_implementation(paged_attention.NAME)
        try:
            waiting += self._groups(answers)
            while waiting or self.running:
                if admitted := self._admit():
                    self._prefill(admitted)
                else:
                    self._decode()
                waiting += self._groups(arrivals())
                while waiting and all(answer.done for answer in waiting[0]):
                    waiting.popleft()
                self._retire()
        finally:
            decoder.set_attn_implementation(attention)

    def _retire(self) -> None:
        """Takes finished answers out of the batch. The prefix cache gets their keys and values first."""
        for answer in [answer for answer in self.running if answer.done]:
            if self.prefixes:
                self.prefixes.keep(answer.request, answer.tokens, self.running[answer], self._prefix_bytes())
            del self.running[answer]

    def _groups(self, answers: list[Answer]) -> list[list[Answer]]:
        return [list(group) for _, group in groupby(answers, lambda answer: answer.request.identity)]

    def _admit(self) -> Running:
        """Takes the waiting groups that have room, up to a pass of tokens. A lone answer always has room."""
        admitted: Running = {}
        size, spare = self.limits.answers, self.network.micro_batch_tokens
        # A pass over prompts holds up the others, so it waits until it has some places to fill.
        while self._waiting and size - len(self.running) >= (1 if admitted else size // 8):
            group = self._waiting[0]
            joining, spare = self._spans(group, size), spare - len(group[0].request.prompt)
            while not self.running and len(joining) > 1 and not self._fits(joining, HEADROOM):
                joining.popitem()
            together = self.running | joining
            if self.running and (len(together) > size or not self._fits(together, HEADROOM)):
                break
            if admitted and spare < 0:
                break
            self.running, admitted = together, admitted | joining
            del group[: len(joining)]
            if not group:
                self._waiting.popleft()
        return admitted

    def _spans(self, group: list[Answer], most: int) -> Running:
        """Spans for a group's first answers. The cache holds all but the last token that each has written."""
        ids, identity = group[0].request.prompt, group[0].request.identity
        shared = (a for a, (span, _) in self.running.items() if span.pool is self._shared)
        if sibling := next((answer for answer in shared if answer.request.identity == identity), None):
            prompt = self.running[sibling][0]
        else:
            prompt = Span(self._shared if len(group) > 1 else self._private, 0, len(ids))
        return {a: (prompt, Span(self._private, len(ids), max(len(a.tokens) - 1, 0))) for a in group[:most]}

    def _fits(self, running: Running, more_tokens: int) -> bool:
        return self.limits.holds(*self._size(running, more_tokens))

    def _prefix_bytes(self) -> float:
        return self.limits.prefix_bytes(*self._size(self.running, PAGE))

    def _size(self, running: Running, more_tokens: int) -> tuple[int, int, int]:
        """Once each answer has so many more tokens: all cached tokens, the answers, and the longest one."""
        written = [min(len(answer.tokens) + more_tokens, answer.request.max_new_tokens) for answer in running]
        prompts = [prompt for prompt, _ in running.values()]
        pages = sum(map(page_count, written)) + sum(page_count(prompt.length) for prompt in set(prompts))
        longest = max(prompt.length + count for prompt, count in zip(prompts, written, strict=True))
        return pages * PAGE, len(running), longest

    def _prefill(self, admitted: Running) -> None:
        """Caches what the admitted answers lack, in passes of bounded size, and gives new ones a token."""
        pending, starting, images = Pending(), dict[Span, list[Answer]](), dict[Span, PromptImages]()
        computed = {prompt for prompt, _ in admitted.values() if prompt.pages}
        self._hold()
        for prompt, members in groupby(admitted, lambda answer: admitted[answer][0]):
            group = list(members)
            new, request = [answer for answer in group if not answer.tokens], group[0].request
            # Of a prompt that is cached already, only the last token's logits are needed.
            if prompt not in starting and (new or prompt not in computed):
                first = prompt.length - 1 if prompt in computed else self._restore(prompt, request, new)
                pending.append((Piece(prompt, first, prompt.length), request.prompt, request))
                starting[prompt] = []
                if request.media:
                    images[prompt] = PromptImages(request, self.network)
                    prompt.shift = images[prompt].shift
            if new:
                starting[prompt] += new
            written = [(admitted[answer][1], answer.tokens) for answer in group if admitted[answer][1].length]
            pending += [(Piece(span, 0, span.length, prompt), ids, request) for span, ids in written]
        longest = max(span.start + span.length for _, span in admitted.values())
        size = int(min(self.network.micro_batch_tokens, self.limits.prefill_tokens(longest)))
        while pending:
            self._prefill_pass(pending, starting, images, size)

    def _restore(self, prompt: Span, request: Request, new: list[Answer]) -> int:
        """Fills the start of a prompt from the prefix cache, and returns how many tokens that gave."""
        count = self.prefixes.restore(request, prompt) if self.prefixes else 0
        for answer in new:
            answer.cached_tokens = count
        return count

    def _prefill_pass(
        self,
        pending: Pending,
        starting: dict[Span, list[Answer]],
        images: dict[Span, PromptImages],
        size: int,
    ) -> None:
        requests, parts = list[Request](), list[PromptPart]()
        pieces, ids, positions, ends = [], list[int](), list[int](), dict[Answer, int]()
        while pending and len(ids) < size:
            piece, tokens, request = pending.popleft()
            span, last = piece.span, min(piece.last, piece.first + size - len(ids))
            if shown := images.get(span):
                parts.append(PromptPart(shown, piece.first, last := shown.end_of_pass(last), len(ids)))
            pieces.append(piece._replace(last=last, blocks=shown.blocks if shown else ()))
            ids += tokens[piece.first : last]
            start = span.start + (piece.prompt.shift if piece.prompt else 0)
            positions += range(start + piece.first, start + last)
            self.prefilling = min(len(ids), size)  # No lower limit would make an image smaller.
            if last == piece.last:
                ends |= dict.fromkeys(starting.get(span, ()), len(ids) - 1)
            else:
                pending.appendleft((piece._replace(first=last), tokens, request))
                # Some rotary embeddings are scaled by a pass's last position, so filler stands at the end.
                ids, positions = [*ids, 0], [*positions, start + piece.last - 1]
            requests += [request] * (len(ids) - len(requests))
        device = self.network.device
        only_sliding = any(part.images.vision.bidirectional == "sliding" for part in parts)
        hidden, head = self._run(requests, ids, positions, Prefill(pieces, device, only_sliding), parts)
        self.limits.token_bytes = pieces[0].span.pool.token_bytes
        if ends:
            rows = list(dict.fromkeys(ends.values()))
            owners = upload([*map(rows.index, ends.values())], device)
            self.advance(list(ends), head(hidden[upload(rows, device)])[owners])

    def _decode(self) -> None:
        """Gives each answer a token. If they have outgrown memory, the latest go back to wait for room."""
        self.prefilling = 0
        while len(self.running) > 1 and not self._fits(self.running, 0):
            answer, _ = self.running.popitem()
            if not (self._waiting and self._waiting[0][0].request.identity == answer.request.identity):
                self._waiting.appendleft([])
            self._waiting[0].insert(0, answer)
        for answer, (_, span) in self.running.items():
            span.length = len(answer.tokens)
        self._hold()
        # Neighbours with one adapter share its products.
        answers = sorted(self.running, key=lambda a: a.request.adapter.name if a.request.adapter else "")
        requests, sequences = (
            [answer.request for answer in answers],
            [*map(self.running.__getitem__, answers)],
        )
        positions = [span.start + span.length - 1 + prompt.shift for prompt, span in sequences]
        ids = [answer.tokens[-1] for answer in answers]
        hidden, head = self._run(requests, ids, positions, Decode(sequences, self.network.device))
        self.advance(answers, head(hidden))

    def _hold(self) -> None:
        if self.prefixes:
            self.prefixes.shrink(self._prefix_bytes())
        spans = dict.fromkeys(span for pair in self.running.values() for span in pair)
        for pool in sorted((self._private, self._shared), key=lambda pool: pool.growth(spans)):  # Free first.
            pool.hold(spans)

    def _run(
        self,
        requests: list[Request],
        ids: list[int],
        positions: list[int],
        paged: Prefill | Decode,
        parts: Sequence[PromptPart] = (),
    ) -> tuple[torch.Tensor, Head]:
        both = upload([[ids], [positions]], self.network.device)
        inputs = {"input_ids": both[0], "position_ids": both[1], "use_cache": False, "paged": paged}
        inputs |= pass_inputs(both[0], np.array(positions), parts) if parts else {}
        self.before_pass([request.adapter for request in requests])
        return self.network.decode(replace(self._blank, inputs=inputs))
