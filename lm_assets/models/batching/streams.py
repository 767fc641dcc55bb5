"""Runs two halves of a step at once on a CPU, each on half of its threads.

A small model's operations are too short to divide well among threads, and Python runs between them on one.
Which stream gets which micro-batch is settled beforehand, so a run is as repeatable as with one stream.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch
from peft.tuners import lora
from torch import nn
from torch.autograd.graph import GradientEdge

from lm_assets.models.batching.batches import MicroBatch, MicroBatches
from lm_assets.models.hardware.costs import PLAIN_TYPES, Shape, stream_tokens
from lm_assets.models.kernels.fused_lora import fusable
from lm_assets.models.quantized_linear import is_4bit

T = TypeVar("T")

_LAYERS = (nn.Linear, nn.Embedding, nn.Identity, nn.SiLU, nn.ModuleList, nn.ModuleDict, nn.ParameterDict)


def is_plain(model: Any) -> bool:
    return model.config.model_type in PLAIN_TYPES and type(model).__module__.startswith("transformers.")


class Streams:
    def __init__(self, model: Any) -> None:
        self._model, self._threads, self._local = model, torch.get_num_threads(), threading.local()
        self._pool = ThreadPoolExecutor(2, initializer=_use_threads, initargs=(self._threads // 2,))
        self.tokens = stream_tokens(Shape.of(model.config.to_dict()))

    def possible(self) -> bool:
        """Whether two threads may run the model as it is now, and take its gradient if that is enabled."""
        model = self._model
        if self._threads % 2 or not is_plain(model) or model.config.attention_dropout:
            return False
        if model.config.rope_parameters["rope_type"] in ("dynamic", "longrope"):  # These keep a state.
            return False
        if torch.is_grad_enabled() and any(p.requires_grad for p in model.lm_head.parameters()):
            return False
        return all(map(_is_stateless, model.modules()))

    def run(self, work: Callable[[MicroBatch], T], batches: MicroBatches) -> list[T]:
        """Calls `work` on each batch, and returns the results in order. Gradients are added once both end."""
        if not batches.second_stream:
            return [work(batch) for batch in batches]
        grad_enabled, stop = torch.is_grad_enabled(), threading.Event()
        trained = [p for p in self._model.parameters() if p.requires_grad]

        def stream(half: Sequence[MicroBatch]) -> tuple[list[T], dict[Any, torch.Tensor]]:
            gradients: dict[Any, torch.Tensor] = {}
            self._local.trained, self._local.gradients = trained, gradients
            try:
                with torch.set_grad_enabled(grad_enabled):
                    return [work(batch) for batch in half if not stop.is_set()], gradients
            finally:
                vars(self._local).clear()

        halves = batches[: batches.second_stream], batches[batches.second_stream :]
        running = [self._pool.submit(stream, half) for half in halves]
        try:
            wait(running, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
            wait(running)
        # A future that this frame still held would keep a failed stream's activations alive, in a cycle.
        ended = running.pop(0).result(), running.pop().result()
        for _, gradients in ended:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return [result for results, _ in ended for result in results]

    def backward(self, output: GradientEdge, gradient: torch.Tensor | None) -> None:
        """Runs a backward pass. Each stream sums its gradients apart, so the order of additions is fixed."""
        if not vars(self._local):
            return torch.autograd.backward(output, gradient)
        trained, sums = self._local.trained, self._local.gradients
        parts = torch.autograd.grad(output, trained, gradient, allow_unused=True)
        for parameter, part in zip(trained, parts, strict=True):
            if part is not None and parameter in sums:
                sums[parameter].add_(part)
            elif part is not None:  # The fused optimizer needs it to be laid out as its parameter is.
                sums[parameter] = torch.empty_like(parameter).copy_(part)


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call takes the process's count, and would undo ours.
    torch.set_num_threads(count)


def _is_stateless(module: Any) -> bool:
    if type(module) is lora.Linear:
        return not module.lora_variant
    if is_4bit(getattr(module, "base_layer", module)):
        return fusable(module)
    return type(module) in _LAYERS or type(module).__module__.startswith(
        ("transformers.models.", "transformers.activations")
    )
