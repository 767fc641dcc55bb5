"""Runs any causal language model in two halves, its decoder and then its head, on packed examples."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.errors import UserError
from lm_assets.models import fallbacks
from lm_assets.models.batches import MicroBatch, idle_batch, lay_out, micro_batch_groups
from lm_assets.models.costs import CPU_MICRO_BATCH
from lm_assets.models.kernels import attention
from lm_assets.models.precision import torch_dtype
from lm_assets.models.process_group import ProcessGroup
from lm_assets.models.sharding import is_sharded

Head = Callable[[torch.Tensor], torch.Tensor]


class Network:
    def __init__(
        self,
        model: Any,
        precision: str,
        max_length: int,
        micro_batch_tokens: int | None,
        group: ProcessGroup | None = None,
    ) -> None:
        self.model, self.precision, self.max_length = model, precision, max_length
        self.device: torch.device = model.device
        self.group = group or ProcessGroup(self.device)
        self.micro_batch_tokens = micro_batch_tokens or (
            CPU_MICRO_BATCH if self.device.type == "cpu" else 8192
        )
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a kernel for each new length.
        self.decoder = model.get_decoder()
        self.sharded = any(map(is_sharded, model.parameters()))
        self._own_attention = model.config._attn_implementation
        self.packed = False
        self._choose_layout(max_length)

    def micro_batches(self, segments: list[Segment], budget: int | None = None) -> Iterator[MicroBatch]:
        """This process's share. With sharded weights, each gets as many as the busiest."""
        budget = budget or self.micro_batch_tokens
        ordered = sorted(segments, key=lambda segment: -len(segment.ids))
        size = self.group.world_size
        shares = [micro_batch_groups(ordered[first::size], budget, self.packed) for first in range(size)]
        for members in (own := shares[self.group.process_rank]):
            yield lay_out(members, self.packed, self.device)
        for _ in range(len(own), max(map(len, shares)) if self.sharded else 0):
            yield idle_batch(self.packed, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch_dtype(self.precision), enabled=self.precision != "fp32")

    def decode(self, batch: MicroBatch) -> tuple[torch.Tensor, Head]:
        """Every position's last hidden state, and a function from any of those to logits."""
        with self.autocast():
            decoded = self.decoder(**batch.inputs)

        def head(hidden: torch.Tensor) -> torch.Tensor:
            # Going through the model's own forward keeps its logit scaling and soft-capping.
            ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
            self.decoder.forward = lambda *_, **__: replace(decoded, last_hidden_state=hidden[None])
            try:
                with self.autocast():
                    return self.model(input_ids=ids, use_cache=False).logits.squeeze(0)
            finally:
                del self.decoder.forward

        return decoded.last_hidden_state.flatten(0, 1), head

    @contextmanager
    def ordinary(self) -> Iterator[Any]:
        """The model as transformers runs it, for generating."""
        packed = self.packed
        self._pack(False)
        try:
            with self.autocast():
                yield self.model
        finally:
            self._pack(packed)

    def _pack(self, packed: bool) -> None:
        if packed != self.packed:
            self.model.set_attn_implementation(attention.NAME if packed else self._own_attention)
            self.packed = packed

    @torch.no_grad()
    def _choose_layout(self, max_length: int) -> None:
        """Packs only a model that is seen to give an example the same logits after any other."""
        self.model.eval()
        config = self.model.config.get_text_config()
        first, other, probe = (
            Segment(ids, np.ones(len(ids), bool))
            for ids in np.random.RandomState(0).randint(0, config.vocab_size, (3, 9))
        )
        with self.autocast():
            alone = self.model(input_ids=torch.tensor(probe.ids[None], device=self.device)).logits[0].float()

        def after(segment: Segment) -> tuple[torch.Tensor, MicroBatch]:
            batch = lay_out([segment, probe], self.packed, self.device)
            hidden, head = self.decode(batch)
            return head(hidden[9:18]).float(), batch

        def agrees(logits: torch.Tensor, tolerance: float) -> bool:
            # Weights that are not finite are the training loop's to report.
            return logits.shape == alone.shape and not (logits - alone).norm() > tolerance * alone.norm()

        tolerance = 1e-3 if self.precision == "fp32" else 0.1
        if (
            self.model._supports_attention_backend
            and (getattr(config, "attention_chunk_size", 0) or max_length) >= max_length
        ):
            self._pack(True)
            try:
                logits, batch = after(first)
                window = getattr(config, "sliding_window", None) or max_length
                slides = "sliding_attention" in (
                    getattr(config, "layer_types", None) or ["sliding_attention"]
                )
                window_kept = (
                    window >= max_length or not slides or window in batch.inputs["boundaries"].windows_seen
                )
                if window_kept and agrees(logits, tolerance) and torch.equal(logits, after(other)[0]):
                    return
            except (NotImplementedError, TypeError):
                pass
            self._pack(False)
        if not agrees(after(first)[0], tolerance):
            raise UserError(f"model: the `{config.model_type}` architecture is not supported; name another.")
        fallbacks.note("packing", "this architecture cannot be packed, so its batches are padded")
