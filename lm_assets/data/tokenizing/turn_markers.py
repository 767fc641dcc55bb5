"""Finds the tokens that open or end a turn, by probing a chat template."""

import re
from contextlib import suppress
from typing import Any

from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.chat_template import (
    ANSWER,
    FUNCTION,
    QUESTION,
    RESULT,
    THOUGHT,
    ChatTemplate,
    TemplateRefusal,
    probe_call,
    probe_tool,
)
from lm_assets.errors import UserError

_THOUGHT_TAG = re.compile("think|thought|reason", re.I)
# A model may know these from another template, and its generation config may stop at them.
_USUAL = re.compile(r"(start|end)[\W_]?of[\W_]?(text|turn)|\b(eo[tm]_id|im_start|im_end|eos)\b", re.I)
_SYSTEM: Message = {"role": "system", "content": "Be kind."}


def turn_markers(template: ChatTemplate) -> list[str]:
    """The added tokens around messages, tool results and tool definitions, and those that end a sequence.

    The tags of a thought or a call are not among them, since a reply may be written with those in its text.
    """

    def written(messages: list[Message], tools: Any = None, prompt: bool = False) -> set[str]:
        with suppress(TemplateRefusal):
            text = template.render(messages, tools, prompt)
            return {token for token in template.added_tokens if token in text}
        return set()

    chat, tools = [QUESTION, ANSWER, QUESTION, ANSWER], [probe_tool(FUNCTION)]
    markers = written(chat) | written([_SYSTEM, *chat])
    around, within = written([QUESTION], prompt=True) | written(chat, tools), set[str]()
    for arguments in ({"key": "value"}, '{"key": "value"}'):
        call = probe_call(FUNCTION, arguments)
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": RESULT, "tool_call_id": call["id"], "name": FUNCTION}
        around |= written([QUESTION, calling, result, ANSWER], tools)
        within |= _in_reply(template, calling)
    within |= _in_reply(template, ANSWER | {"reasoning_content": THOUGHT})
    markers = {token for token in markers | (around - within) if not _THOUGHT_TAG.search(token)}
    markers |= {template.variables.get(f"{role}_token", "") for role in ("bos", "eos", "pad")}
    with suppress(UserError):  # Plain text can be trained on, whatever the template does with a reply.
        markers.update(template.stops)
    if not starts_with_message(template):
        markers.update(filter(_USUAL.search, template.added_tokens))
    return [token for token in template.added_tokens if token in markers]


def starts_with_message(template: ChatTemplate) -> bool:
    """Whether nothing but BOS comes before the first message, as with the `plain` template."""
    bos = template.variables.get("bos_token") or ""
    return template.probe(ANSWER).removeprefix(bos).startswith(QUESTION["content"])


def _in_reply(template: ChatTemplate, reply: Message) -> set[str]:
    text = template.probe(reply).rpartition(QUESTION["content"])[2]
    return {token for token in template.added_tokens if token in text}
