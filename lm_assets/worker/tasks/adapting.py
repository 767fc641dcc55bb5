"""What a training run trains: its adapter's layers, the rows of tokens, and the routers' balance."""

from typing import Any

import torch

from lm_assets.errors import UserError
from lm_assets.inference.generating import end_of_turn
from lm_assets.models import fallbacks
from lm_assets.models.adapters.adapted import NewAdapter, Rows
from lm_assets.models.adapters.continued import ContinuedAdapter
from lm_assets.models.adapters.target_layers import target_layers
from lm_assets.models.adapters.trainable_targets import trainable_targets
from lm_assets.models.eva import components
from lm_assets.models.eva.preconditioner import Preconditioner, read_preconditioners
from lm_assets.models.families.configs import expert_count
from lm_assets.models.families.end_of_turn import unlearned
from lm_assets.models.loading import load_model
from lm_assets.models.network import Network
from lm_assets.models.quantized_experts import has_quantized_experts
from lm_assets.models.router_loss import RouterLoss
from lm_assets.progress import Log
from lm_assets.worker.job import Job, TrainTask


class Adaptation:
    """A recipe's adapter, checked against the model before anything costly runs."""

    def __init__(self, job: Job[TrainTask], network: Network, tokenizer: Any, log: Log) -> None:
        assert job.adapter
        self.job, self.adapter, self.model = job, job.adapter, network.model
        self.targets = trainable_targets(network, target_layers(self.model, self.adapter), self.adapter)
        images, tower = job.task.data.images, network.vision and network.vision.tower
        self.tower_layers = tower.linear_layers() if images and tower and images.train == "tower" else {}
        self.projectors = tower.projectors if images and tower and images.train != "none" else []
        in_4_bits = getattr(self.model, "is_loaded_in_4bit", False)
        if in_4_bits and expert_count(self.model.config.to_dict()) and not has_quantized_experts(self.model):
            fallbacks.note("4-bit experts", "only this model's linear layers are held in 4 bits")
        self.rows: Rows | None = None
        self.preconditioners: dict[str, Preconditioner] = {}
        if job.task.svd_file:
            self.rows = components.from_file(job.task.svd_file, self.model, self.targets)
        elif job.task.svd and self.adapter.eva.precondition:
            self.preconditioners = read_preconditioners(job.task.svd, network.device)
            self.rows = components.preconditioned(job.task.svd, self.adapter, self.preconditioners)
        elif job.task.svd:
            self.rows = components.from_pass(job.task.svd, self.adapter)

        added = tokenizer.convert_tokens_to_ids(list(dict.fromkeys(job.model.add_tokens)))
        endings = end_of_turn(tokenizer) if job.task.data.conversations else []
        endings = [] if self._trains_head() else [token for token in endings if token not in added]
        with network.vocabulary.gathered():
            never_learned = unlearned(self.model, endings)
        setting = self.adapter.train_end_of_turn
        self.tokens = added + (never_learned if setting == "auto" else endings if setting else [])
        self.token_metrics = {
            "unlearned_tokens": tokenizer.convert_ids_to_tokens(never_learned),
            "trained_rows": tokenizer.convert_ids_to_tokens(self.tokens),
        }
        if setting is True and not job.task.data.conversations:
            log("adapter.train_end_of_turn is unused, since the data holds no conversation.")
        if names := ", ".join(self.token_metrics["unlearned_tokens"]):
            remedy = (
                "this model may not learn to stop. Set `adapter.train_end_of_turn: auto` to train its row"
            )
            log(f"The base never learned {names}, so {'its row is trained too' if setting else remedy}.")

    def apply(self, steps: int) -> NewAdapter:
        adapted = NewAdapter(
            self.model,
            self.adapter,
            self.targets,
            self.rows,
            self.tokens,
            steps,
            self.tower_layers,
            self.projectors,
        )
        if self.adapter.initialisation == "loftq":
            trusted = self.job.model.trust_remote_code
            exact = load_model(self.job.base, self.model.dtype, torch.device("cpu"), trusted=trusted)
            adapted.correct_quantization(exact.get_submodule)
        return adapted

    def _trains_head(self) -> bool:
        """Whether `also_train` names the head, or the embedding that it is tied to."""
        head = self.model.get_output_embeddings().weight
        return any(
            getattr(module, "weight", None) is head and f".{name}".endswith(f".{suffix}")
            for name, module in self.model.named_modules()
            for suffix in self.adapter.also_train
        )


def continued_adapter(
    job: Job[TrainTask], network: Network, tokenizer: Any, log: Log
) -> ContinuedAdapter | None:
    if not (job.adapter and job.task.starting_adapter):
        return None
    adapter = ContinuedAdapter(network.model, job.task.starting_adapter, job.adapter.dropout)
    rows, added = adapter.trained_rows, job.model.add_tokens
    if rows is not None and not rows.issuperset(tokenizer.convert_tokens_to_ids(list(added))):
        raise UserError(
            "model.add_tokens: the adapter of `adapter.start_from` has no rows for these tokens, so they "
            "could not be learned; remove them, or train a new adapter on its merged model."
        )
    log(f"Starting from an adapter of rank {adapter.config.r} on {len(adapter.layers):,} layers.")
    if adapter.saved_dropout != job.adapter.dropout:
        log(f"Its dropout was {adapter.saved_dropout:g}, and `adapter.dropout` is {job.adapter.dropout:g}.")
    return adapter


def router_loss(network: Network, wanted: float | str, log: Log) -> RouterLoss | None:
    model = network.model
    configured = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    if not (weight := configured if isinstance(wanted, str) else wanted):
        return None
    with network.unpacked():
        ids = torch.tensor(network.probes[0].ids[None], device=network.device)
        loss = RouterLoss.of(model.eval(), ids, weight) if expert_count(model.config.to_dict()) else None
    if loss:
        log(f"The routers' load-balancing loss has a weight of {weight:g}.")
    elif wanted != "auto":
        log("model.router_loss is unused, since this architecture has no such loss.")
    return loss
