"""What plain transformers and peft answer about pictures."""

import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText


def load(base, adapter=None):
    model = AutoModelForImageTextToText.from_pretrained(base)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def inputs(processor, *parts):
    """For a question of texts and pictures."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    return processor.apply_chat_template([{"role": "user", "content": content}], **options)


def greedy(model, given, count):
    """The tokens, which no stop token ends, and the log-probability of each."""
    options = {
        "do_sample": False,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    written = model.generate(**given, max_new_tokens=count, **options)
    logprobs = torch.cat(written.logits).log_softmax(1).amax(1)
    return written.sequences[0, given["input_ids"].shape[1] :].tolist(), logprobs.tolist()


@torch.no_grad()
def log_likelihood(model, given, ending):
    """Of the tokens `ending`, after the question. It is for a model that takes no types of tokens."""
    ids = torch.cat([given["input_ids"], torch.tensor([ending])], 1)
    logits = model(**dict(given) | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits[0]
    return float(logits[-len(ending) - 1 : -1].log_softmax(1)[range(len(ending)), ending].sum())
