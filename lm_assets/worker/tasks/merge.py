"""Folds an adapter into its base, or a shared-weight Llama into a plain one. The sums are in fp32."""

import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from lm_assets.errors import UserError
from lm_assets.models.adapters.whole_model import adapts_whole_model
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.export.checkpoint import save_checkpoint, stored_format, untie
from lm_assets.models.export.tokenizer_files import save_tokenizer
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import fit_vocabulary, load_plain, load_result
from lm_assets.progress import Log
from lm_assets.worker.job import Job, MergeTask
from lm_assets.worker.metrics import MergeMetrics


@torch.no_grad()
def run(job: Job[MergeTask], group: ProcessGroup, log: Log) -> MergeMetrics:
    trained, added, trusted = job.task.trained, job.tokenizer.add_tokens, job.model.trust_remote_code
    tokenizer = AutoTokenizer.from_pretrained(trained, trust_remote_code=trusted)
    ids = torch.tensor([tokenizer.encode(job.task.probe)[:64]])
    model = load_result(job.base, trained, job.model, tokenizer, added, torch.float32, torch.device("cpu"))
    before = model.eval()(input_ids=ids, use_cache=False).logits
    if not isinstance(model, PeftModel):
        model = model.to_llama()
    elif not getattr(model, "is_loaded_in_4bit", False):
        model = model.merge_and_unload()
    else:
        # The adapter was trained against the rounded weights, so it is added to those.
        # A base with more digits than the run's precision would round to other 4-bit values in fp32.
        experts = job.model.quantize_experts
        read_as = torch_dtype(job.train.precision) if experts else torch.float32
        model = load_plain(
            job.base, read_as, trusted, job.model.quantize, adapts_whole_model(trained), experts
        ).float()
        fit_vocabulary(model, tokenizer, added)
        model = PeftModel.from_pretrained(model, trained).merge_and_unload()
    like_base = job.task.dtype == "base"
    dtype = stored_format(job.base) if like_base else torch_dtype(job.task.dtype)
    rounded = _round(model, dtype, keep_vectors=like_base)
    drift = float((model.eval()(input_ids=ids, use_cache=False).logits - before).abs().max())
    for tensor in rounded:
        tensor.data = tensor.data.to(dtype)
    if not torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        untie(model)  # Loading would replace the trained head with the embedding.
    model.generation_config = GenerationConfig.from_pretrained(trained)
    parameters = save_checkpoint(model, job.base, job.output, trusted)
    save_tokenizer(tokenizer, job.tokenizer_folder, job.output)
    return {"parameters": parameters, "logit_drift": drift, "dtype": str(dtype).removeprefix("torch.")}


def _round(model: torch.nn.Module, dtype: torch.dtype, keep_vectors: bool) -> list[torch.Tensor]:
    """Rounds the weights in place to values that `dtype` can hold, and returns the rounded tensors.

    Publishers keep some vectors in fp32, such as a router's bias. They are those that rounding would change.
    """
    rounded = []
    for name, tensor in model.state_dict(keep_vars=True).items() if dtype != torch.float32 else ():
        if not tensor.is_floating_point():
            continue
        narrow = tensor.to(dtype)
        if (narrow.isinf() & tensor.isfinite()).any():
            raise UserError(f"merged.dtype: {name} is too large for that format; set `bf16` or `fp32`.")
        if not (keep_vectors and tensor.ndim < 2 and not torch.equal(narrow.to(tensor.dtype), tensor)):
            rounded.append(tensor.copy_(narrow))
    return rounded
