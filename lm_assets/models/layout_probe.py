"""Chooses how a model's batches are laid out: as prefix trees, end to end, or padded.

A layout is used only if a few tokens get the logits from it that they get from the plain model, and its
attention has the right gradients.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.errors import first_line
from lm_assets.models import fallbacks
from lm_assets.models.attention_probe import attention_agrees
from lm_assets.models.batching.batches import MicroBatch, lay_out
from lm_assets.models.families.configs import UnusableModel, expert_count
from lm_assets.models.families.family import family
from lm_assets.models.probing import unless_unsupported

# The length of a probe sequence, and of the prefix that two of them share in a tree.
_PROBE, _TRUNK = 9, 5
_UNPACKABLE = "this architecture cannot be packed"
_UNSHARABLE = "this architecture computes each sequence separately"
_WRONG_GRADIENTS = "the attention kernel failed a check of its gradients on this device"


def probe_segments(vocabulary: int) -> list[Segment]:
    rows = np.random.RandomState(0).randint(0, vocabulary, (3, _PROBE))
    return [Segment(ids, np.ones(_PROBE, bool)) for ids in rows]


class Probed(Protocol):
    """The part of a `Network` that the probes use."""

    model: Any
    decoder: Any
    device: torch.device
    probes: list[Segment]
    packed: bool
    sharing: bool

    @property
    def probe_tolerance(self) -> float: ...

    def autocast(self) -> AbstractContextManager[Any]: ...

    def run_decoder(self, batch: MicroBatch) -> Any: ...

    def decode(self, batch: MicroBatch) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]: ...


@dataclass
class LayoutProbe:
    network: Probed
    pack: Callable[[bool], None]
    """Turns the network's packed attention on or off."""
    max_length: int

    @torch.no_grad()
    def choose(self) -> None:
        """Sets the network's `packed` and `sharing`, and its `decoder` if the head cannot run separately."""
        network = self.network
        network.model.eval()
        alone = self._plain_logits()
        if not (reason := self._obstacle_in_config()):
            self.pack(True)
            reason = self._obstacle_to_packing(alone)
        if reason:
            self.pack(False)
            fallbacks.note("packing", f"{reason}, so its batches are padded")
            return self._check_padded(alone)
        if reason := self._obstacle_to_trees(alone):
            fallbacks.note("prefix trees", reason)
        network.sharing = not reason

    def _plain_logits(self) -> torch.Tensor:
        """The last probe's, from the whole model with transformers' attention."""
        network = self.network
        try:
            with network.autocast():
                ids = torch.tensor(network.probes[-1].ids[None], device=network.device)
                return network.model(input_ids=ids, use_cache=False).logits[0].float()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UnusableModel(
                f"the `{network.model.config.model_type}` architecture does not run on text alone "
                f"({first_line(error)}); name another."
            ) from None

    def _obstacle_in_config(self) -> str | None:
        model, decoder = self.network.model, self.network.decoder
        config = model.config.get_text_config()
        if not decoder._supports_attention_backend or decoder is model:
            return _UNPACKABLE
        if (getattr(config, "attention_chunk_size", 0) or self.max_length) < self.max_length:
            return "this architecture attends in chunks"
        if re.search("sparse|index", str(getattr(config, "layer_types", ""))):
            return "this architecture chooses the tokens that it attends to"
        return family(config.model_type).unpackable

    def _obstacle_to_packing(self, alone: torch.Tensor) -> str | None:
        """An example must have the same logits after any other."""
        config, (first, other, probe) = self.network.model.config.get_text_config(), self.network.probes
        if not self._matches_packed(alone):
            return _UNPACKABLE
        self.network.run_decoder(batch := self._batch([probe]))
        forms = batch.inputs["boundaries"].spans
        window = getattr(config, "sliding_window", None) or self.max_length
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if slides and window < self.max_length and window not in {form.options.window for form in forms}:
            return _UNPACKABLE
        if not attention_agrees(forms, self.network.device, tree=False):
            return _WRONG_GRADIENTS
        one, another = self._batch([first, probe]), self._batch([other, probe])
        return _UNPACKABLE if self._leaks(one, another, slice(_PROBE), slice(_PROBE, 2 * _PROBE)) else None

    def _obstacle_to_trees(self, alone: torch.Tensor) -> str | None:
        """The last probe must keep its logits as a branch that lies after another."""
        *others, probe = self.network.probes
        # The token 0 sorts these before the probe.
        siblings = (np.concatenate([probe.ids[:_TRUNK], [0], other.ids[_TRUNK + 1 :]]) for other in others)
        one, another = (self._batch([Segment(ids, probe.mask), probe], tree=True) for ids in siblings)
        branch = slice(_PROBE, 2 * _PROBE - _TRUNK)
        if not self._matches(alone[_TRUNK:], one, branch):
            return _UNSHARABLE
        if not attention_agrees(one.inputs["boundaries"].spans, self.network.device, tree=True):
            return _WRONG_GRADIENTS
        return _UNSHARABLE if self._leaks(one, another, slice(_TRUNK, _PROBE), branch) else None

    def _check_padded(self, alone: torch.Tensor) -> None:
        network, (_, other, probe) = self.network, self.network.probes
        if network.decoder is network.model or not self._matches_packed(alone):
            network.decoder = network.model
            fallbacks.note("chunked head", "this architecture computes every logit at once, in more memory")
        half = _PROBE // 2
        changed = Segment(np.concatenate([probe.ids[:half], other.ids[half:]]), probe.mask)
        batches = self._batch([probe]), self._batch([changed])
        if not self._matches_packed(alone) or self._leaks(*batches, slice(half, _PROBE), slice(half)):
            raise UnusableModel(
                f"the `{network.model.config.model_type}` architecture cannot be trained, since a token's "
                "logits depend on what comes after it or beside it; name a causal language model."
            )

    def _batch(self, segments: list[Segment], tree: bool = False) -> MicroBatch:
        return lay_out(segments, self.network.packed, self.network.device, tree)

    def _logits(self, batch: MicroBatch, places: slice) -> torch.Tensor:
        hidden, head = self.network.decode(batch)
        return head(hidden[places]).float()

    def _matches_packed(self, alone: torch.Tensor) -> bool:
        """Whether the last probe keeps its logits in a batch with the first."""
        return self._matches(alone, self._batch(self.network.probes[::2]), slice(_PROBE, 2 * _PROBE))

    def _matches(self, alone: torch.Tensor, batch: MicroBatch, places: slice) -> bool:
        logits = unless_unsupported(lambda: self._logits(batch, places))
        if logits is None or logits.shape != alone.shape:
            return False
        if alone.isfinite().all() and not logits.isfinite().all():
            return False
        error = (logits - alone).norm() / alone.norm()
        if expert_count(self.network.model.config.to_dict()):  # Rounding may send a token to another expert.
            error = ((logits - alone).norm(dim=1) / alone.norm(dim=1)).median()
        # Weights that are not finite are the training loop's to report.
        return not error > self.network.probe_tolerance

    def _leaks(self, one: MicroBatch, another: MicroBatch, changed: slice, watched: slice) -> bool:
        """Whether the tokens at `changed`, where the two batches differ, reach the logits at `watched`.

        Experts round by what else they are sent, so unequal logits prove nothing. A gradient does.
        """
        if torch.equal(self._logits(one, watched), self._logits(another, watched)):
            return False
        embedded: list[torch.Tensor] = []

        def watch(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        embedding = self.network.model.get_input_embeddings()
        with torch.enable_grad(), embedding.register_forward_hook(watch):
            (gradient,) = torch.autograd.grad(self._logits(one, watched).square().sum(), embedded[0])
        return bool((gradient.flatten(0, 1)[changed].abs() > 0).any())
