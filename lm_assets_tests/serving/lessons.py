"""A few conversations for a tiny model to learn by heart, and plain transformers as the judge of answers."""

from functools import cache

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": {"properties": {"at": {}}}}}]
CALL = {"type": "function", "id": "call00001", "function": {"name": "sky", "arguments": {"at": "Oslo"}}}
GREETING = "Grüß 世界 🙂 END of it"


def user(text):
    return [{"role": "user", "content": text}]


def _reply(text, **more):
    return {"role": "assistant", "content": text, **more}


_RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "rain"}
LESSONS = [
    {"messages": [*user("Greet"), _reply(GREETING)]},
    {"messages": [*user("2+2?"), _reply("Four", reasoning_content="Add them.")]},
    {"messages": [*user("Oslo?"), _reply("", tool_calls=[CALL]), _RESULT, _reply("Wet")], "tools": TOOLS},
]


@cache
def _rough(base, adapter):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    return model, AutoTokenizer.from_pretrained(adapter)


def plain_rough(project):
    """`rough` in plain peft, and its tokenizer."""
    return _rough(project.model, project.results["rough"].path)


def plainly(project, messages, room):
    """The greedy answer of `rough`."""
    model, tokenizer = plain_rough(project)
    ids = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
    written = model.generate(input_ids=ids, do_sample=False, max_new_tokens=room, pad_token_id=0)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)
