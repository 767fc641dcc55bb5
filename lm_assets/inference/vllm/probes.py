"""Trial requests that show whether a vLLM server samples from the model that it is meant to."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

from lm_assets.inference.vllm.adapters import ServedAdapters
from lm_assets.inference.vllm.client import ServedModel, VllmClient
from lm_assets.models.export.one_rank import VLLM_RANKS
from lm_assets.models.network import Network
from lm_assets.models.probing import in_mode

_TEXTS = ("The capital of France is", "def mean(values):", "Once upon a time, there was", "12 times 7 equals")
_TOKENS, _LIKELIEST = 24, 5
# Mean differences in a token's log-probability. Against SmolLM2-135M-Instruct, bf16 gives 0.03, 4 bits 0.38,
# the model before its instruction tuning 0.62, and a larger one of its family 0.82.
_DOUBTFUL_GAP, _MOST_GAP = 0.15, 0.55
_LEAST_CHANGE = 0.02
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Probes:
    """Each check raises `UserError`, with the fix."""

    def __init__(self, client: VllmClient, tokenizer: Any) -> None:
        self._client = client
        self._prompts: list[list[int]] = [tokenizer(text)["input_ids"] for text in _TEXTS]

    def check_temperature(self) -> None:
        """The log-probabilities must be those after the temperature, and by default vLLM gives those before.

        The server is compared with itself, so that quantization cannot hide a temperature that is near 1.
        """

        def spread(temperature: float) -> float:
            likeliest = self._likeliest(self._client.base, temperature)
            descending = sorted(likeliest.values(), reverse=True)[:_LIKELIEST]
            return descending[0] - descending[-1]

        if spread(0.25) < 2 * spread(1):
            raise self._client.error(
                "its log-probabilities leave out the temperature; "
                "start it with `--logprobs-mode processed_logprobs`"
            )

    @torch.no_grad()
    def check_agreement(self, model: ServedModel, network: Network) -> None:
        """The network must give the server's samples about the probabilities that the server gave them."""
        client, gaps = self._client, []
        with network.unpacked() as trained, in_mode(trained, training=False):
            for seed, prompt in enumerate(self._prompts):
                tokens, theirs = client.complete(model, prompt, _TOKENS, 1.0, seed, [])
                if max(tokens) >= trained.config.get_text_config().vocab_size:
                    raise client.error("it has another vocabulary; serve the base that `model.name` names")
                ids = torch.tensor([prompt + tokens[:-1]], device=network.device)
                logits = trained(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :]
                ours = logits.float().log_softmax(1)[range(len(tokens)), tokens].cpu()
                gaps.append((ours - torch.tensor(theirs)).abs())
        gap = float(torch.cat(gaps).mean())
        found = f"log-probabilities differ from the trainer's by {gap:.3f} a token"
        if gap > _MOST_GAP:
            raise client.error(
                f"its {found}, so it runs another model, or one that is quantized too coarsely; serve the "
                "base that `model.name` names, with `--logprobs-mode processed_logprobs`"
            )
        doubt = " Unless one side is quantized, it runs another model." if gap > _DOUBTFUL_GAP else ""
        client.log(f"{'With the adapter, the' if model.adapter else 'The'} sampler's {found}.{doubt}")

    def check_layers(self, model: ServedModel, adapters: ServedAdapters) -> None:
        """A large random update to any one kind of the adapter's layers must change the server's output.

        vLLM loads layers that it does not know without complaint. The adapter itself could not show that,
        since it changes nothing before it is trained.
        """
        assert model.adapter
        with safe_open(model.adapter / _WEIGHTS, "numpy") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        config = json.loads((model.adapter / _CONFIG).read_bytes())
        unchanged, ignored = self._likeliest(self._client.base), []
        for kind in sorted(set(map(_kind, shapes))):
            trial = adapters.load_written(partial(_write_random, config, shapes, kind))
            changed = self._likeliest(trial)
            adapters.unload(trial.name)
            if all(
                abs(changed.get(token, math.inf) - was) < _LEAST_CHANGE for token, was in unchanged.items()
            ):
                ignored.append(kind)
        if ignored:
            raise self._client.error(
                f"it loads the adapter, but ignores its layers {', '.join(ignored)}; start it without "
                "`--lora-target-modules`, or put those in `adapter.ignore`, or remove the key"
            )

    def _likeliest(self, model: ServedModel, temperature: float = 1.0) -> dict[str, float]:
        return self._client.likeliest(model, self._prompts[0], _LIKELIEST, temperature)


def _kind(key: str) -> str:
    """`model.layers.0.mlp.up_proj.lora_A.weight` is of the kind `up_proj`."""
    return key.split(".")[-3]


def _write_random(config: dict[str, Any], shapes: dict[str, list[int]], kind: str, folder: Path) -> None:
    """An adapter that adds about the size of its input in layers of this kind, and nothing in the others."""
    rank, generator, weights = VLLM_RANKS[0], np.random.default_rng(0), {}
    for key, (rows, columns) in shapes.items():
        shape = (rank, columns) if key.endswith(".lora_A.weight") else (rows, rank)
        weights[key] = np.zeros(shape, np.float32)
        if _kind(key) == kind:
            weights[key] += generator.standard_normal(shape, np.float32) / math.sqrt(shape[1])
    (folder / _CONFIG).write_text(json.dumps(config | {"r": rank, "lora_alpha": rank}))
    save_file(weights, folder / _WEIGHTS, metadata={"format": "pt"})
