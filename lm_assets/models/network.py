"""Runs any causal language model in two halves, its decoder and then its head, on packed examples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching import grouping
from lm_assets.models.batching.batches import MicroBatch, MicroBatches, Row, idle_batch, lay_out, lay_out_rows
from lm_assets.models.batching.prefix_trees import Rows
from lm_assets.models.batching.streams import Streams, is_plain
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.distributed.sharding import is_sharded
from lm_assets.models.distributed.vocabulary_shards import VocabularyShards
from lm_assets.models.families.structure import decoder_of
from lm_assets.models.hardware.costs import CPU_MICRO_BATCH
from lm_assets.models.hardware.precision import sum_dtype
from lm_assets.models.kernels import attention
from lm_assets.models.layout_probe import LayoutProbe, probe_segments
from lm_assets.models.memory.saver import MemorySaver
from lm_assets.models.probing import in_mode
from lm_assets.models.router_loss import RouterLoss
from lm_assets.models.vision.inputs import Vision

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
        default_budget = 8192 if self.device.type == "cuda" else CPU_MICRO_BATCH
        self.micro_batch_tokens = micro_batch_tokens or default_budget
        self.common_budget: int | None = None
        """The other processes' `micro_batch_tokens`, once this one has lowered its own."""
        self._sized_for_speed = not micro_batch_tokens and self.device.type == "cpu"
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a kernel for each new length.
        self.decoder = decoder_of(model)
        """The model without its head, or all of it where the head cannot be run separately."""
        self.router_loss: RouterLoss | None = None
        self.vision: Vision | None = None
        """It must be set before a batch with images runs."""
        self.probes = probe_segments(model.config.get_text_config().vocab_size)
        self.sharded = any(map(is_sharded, model.parameters()))
        self.vocabulary = VocabularyShards(model, self.sharded)
        self.streams = Streams(model)
        self.memory = MemorySaver(self.decoder)
        self.before_backward: Callable[[], None] | None = None
        """Called once the head has its gradient, as the backward pass enters the decoder."""
        self._unpacked_attention = self.decoder.config._attn_implementation
        self.packed = False
        self.sharing = False
        """Whether equal leading tokens may be computed once."""
        with self.vocabulary.gathered():
            self._choose_layout(max_length)

    def micro_batches(
        self, rows: Sequence[Row], budget: int | None = None, *, share: bool = True, streams: bool = False
    ) -> MicroBatches:
        """This process's part of the rows. With sharded weights, every process gets as many batches.

        `share` allows prefix trees. With `streams`, the batches may be in two halves for `Streams.run`.
        """
        budget = budget or self.micro_batch_tokens
        listed = [[row] if isinstance(row, Segment) else row for row in rows]
        rank, size = self.group.process_rank, self.group.world_size
        common = (size > 1 and self.common_budget) or budget
        shares, trees, computed = self._divide(listed, common, size, share)
        groups = shares[rank]
        if common != budget:  # Which rows are whose depends on the budget, and all must agree on that.
            local = [index for members in groups for index in members]
            (parts,), trees, _ = self._divide([listed[index] for index in local], budget, 1, share)
            groups = [[local[at] for at in members] for members in parts]
        second_stream = 0
        if streams and (halves := self._in_streams(listed, budget, computed)):
            (first, second), trees, computed = halves
            groups, second_stream = first + second, len(first)
        batches = MicroBatches(
            lay_out_rows({index: listed[index] for index in members}, self.packed, self.device, trees)
            for members in groups
        )
        missing = max(map(len, shares)) - len(batches) if self.sharded else 0
        batches.extend(idle_batch(self.packed, self.device) for _ in range(missing))
        batches.computed_tokens, batches.second_stream = computed, second_stream
        return batches

    def lower_budget(self, tokens: int) -> None:
        """Makes micro-batches smaller in this process alone."""
        self.common_budget = self.common_budget or self.micro_batch_tokens
        self.micro_batch_tokens = tokens

    def _limits_memory(self, budget: int) -> bool:
        """Whether the budget is a limit on memory. A CPU's default is not, since it is chosen for speed."""
        return not (self._sized_for_speed and budget == CPU_MICRO_BATCH)

    def _in_streams(self, rows: Rows, budget: int, computed: int) -> grouping.Division | None:
        if self._limits_memory(budget) or self.group.world_size > 1:
            return None
        if not (self.packed and self.streams.possible()):
            return None
        return grouping.in_streams(rows, budget, self.sharing, computed, self.streams.tokens)

    def _divide(self, rows: Rows, budget: int, processes: int, share: bool) -> grouping.Division:
        division = None
        if share and self.sharing and self.packed:
            free_trunk = not self._limits_memory(budget)  # A long prefix would leave none of it for branches.
            division = grouping.in_trees(rows, budget, processes, free_trunk)
        return division or grouping.without_trees(rows, budget, processes, self.packed)

    @torch.no_grad()
    def uses_dropout(self) -> bool:
        """Whether training draws random numbers, of which a shared token would get one for all its rows."""
        devices = [] if self.device.type == "cpu" else [self.device]
        generators = torch.get_device_module(self.device)

        def states() -> list[torch.Tensor]:
            return [torch.get_rng_state(), *(generators.get_rng_state(device) for device in devices)]

        with in_mode(self.model, training=True), torch.random.fork_rng(devices, device_type=self.device.type):
            before = states()
            self.run_decoder(self._batch(self.probes[:1]))
            return not all(map(torch.equal, before, states()))

    def accumulator(self, *shape: int) -> torch.Tensor:
        """Zeros on the device, in the number format that losses are added up in."""
        return torch.zeros(shape, dtype=sum_dtype(self.device), device=self.device)

    @property
    def probe_tolerance(self) -> float:
        """The relative error up to which a fast path counts as agreeing with the plain one."""
        return 1e-3 if self.precision == "fp32" else 0.1

    def autocast(self) -> AbstractContextManager[Any]:
        return self.group.autocast(self.precision)

    def decode(self, batch: MicroBatch) -> tuple[torch.Tensor, Head]:
        """Every position's last hidden state, and a function from any of those to logits."""
        balancing = self.router_loss and self.model.training and torch.is_grad_enabled()
        decoded = self.run_decoder(batch, routing=bool(balancing))
        has_head = self.decoder is self.model
        states = (decoded.logits if has_head else decoded.last_hidden_state).flatten(0, 1)
        if self.router_loss and balancing:
            states = self.router_loss.attach(states, decoded.router_logits, batch.real)
        if (announce := self.before_backward) and states.requires_grad:
            states.register_hook(lambda _: announce())
        if has_head:
            return states, torch.clone
        if getattr(decoded, "router_logits", None):
            decoded = replace(decoded, router_logits=None)
        # Here, since every process decodes as often as the others, but may have fewer chunks for the head.
        weights = self.vocabulary.for_head()

        def head(hidden: torch.Tensor) -> torch.Tensor:
            if is_plain(self.model):  # Two streams may be here at once, and cannot both patch the decoder.
                with self.autocast(), self.vocabulary.in_place(weights):
                    return self.model.lm_head(hidden[None]).squeeze(0)
            # Going through the model's forward keeps its logit scaling and soft-capping.
            ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
            self.decoder.forward = lambda *_, **__: replace(decoded, last_hidden_state=hidden[None])
            try:
                with self.autocast(), self.vocabulary.in_place(weights):
                    return self.model(input_ids=ids, use_cache=False).logits.squeeze(0)
            finally:
                del self.decoder.forward

        return states, head

    def run_decoder(self, batch: MicroBatch, routing: bool = False) -> Any:
        self.memory.prepare(batch.inputs["input_ids"].numel())
        with self.autocast(), self.vocabulary.gathered(head=self.decoder is self.model):
            assert self.vision or not batch.with_media
            inputs = self.vision.decoder_inputs(batch) if self.vision and batch.with_media else batch.inputs
            inputs = inputs | {"input_ids": None} if "inputs_embeds" in inputs else inputs
            return self.decoder(**inputs, **({"output_router_logits": True} if routing else {}))

    @contextmanager
    def unpacked(self) -> Iterator[Any]:
        """Gives the model with transformers' attention in place of the packed one, as for generating."""
        packed = self.packed
        self._pack(False)
        try:
            with self.autocast(), self.vocabulary.gathered():
                yield self.model
        finally:
            self._pack(packed)

    def _pack(self, packed: bool) -> None:
        if packed != self.packed:
            self.decoder.set_attn_implementation(attention.NAME if packed else self._unpacked_attention)
            self.packed = packed

    def _choose_layout(self, max_length: int) -> None:
        LayoutProbe(self, self._pack, max_length).choose()

    def _batch(self, segments: list[Segment]) -> MicroBatch:
        return lay_out(segments, self.packed, self.device)
