"""The templates in TRL's package, and a judge of sequences that knows only `apply_chat_template`."""

import json
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import count, groupby, product
from pathlib import Path

from jinja2 import TemplateError

from lm_assets.data.records.record import Record
from lm_assets.data.tokenizing.encoder import Encoder
from lm_assets.data.tokenizing.record_encoder import RecordEncoder
from lm_assets.data.tokenizing.template_defaults import with_defaults
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup
from lm_assets.recipe.schema import Data
from lm_assets_tests import tiny

TRL = {
    path.stem: path for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
}
_MARKER = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?(?:think|assistant|tool_call|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
)
_WORD = re.compile(r"w\d+x")


def markers(*names):
    return sorted({token for name in names for token in _MARKER.findall(TRL[name].read_text())})


@cache
def _tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(markers(*TRL), special_tokens=True)
    return tokenizer


@cache
def _encoder():
    return Encoder(_tokenizer().backend_tokenizer.to_str())


class Writer:
    """Conversations in which each text is a word of its own."""

    def __init__(self):
        self.numbers = count(100)

    def word(self):
        return f"w{next(self.numbers)}x"

    def say(self, role):
        return {"role": role, "content": self.word()}

    def reply(self, thought=None, calls=0, text=None):
        message = {"role": "assistant", "content": self.word() if text or not calls else ""}
        if thought == "field":
            message["reasoning_content"] = self.word()
        elif thought == "tags":
            message["content"] = f"<think>\n{self.word()}\n</think>\n\n{message['content']}"
        for _ in range(calls):
            function = {"name": self.word(), "arguments": {self.word(): self.word()}}
            call = {"type": "function", "id": f"id{next(self.numbers):07}", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return message

    def calling(self, calls, **options):
        message = self.reply(calls=calls, **options)
        results = [
            self.say("tool") | {"tool_call_id": call["id"], "name": call["function"]["name"]}
            for call in message["tool_calls"]
        ]
        return [message, *results]

    def tools(self):
        parameters = {
            "type": "object",
            "properties": {self.word(): {"type": "string", "description": "One."}},
        }
        function = {"name": self.word(), "description": self.word(), "parameters": parameters}
        return [{"type": "function", "function": function}]


def words(value):
    return _WORD.findall(json.dumps(value))


def _respelled(message, text_arguments, field):
    if field and (thought := re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"])):
        message = message | {"reasoning_content": thought[1], "content": thought[2]}
    if text_arguments and "tool_calls" in message:
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        message = message | {"tool_calls": calls}
    return message


def one_call_a_turn(messages):
    spread, calls = [], []
    for message in messages:
        if message["role"] == "assistant" and "tool_calls" in message:
            first, *calls = message["tool_calls"]
            bare = {key: own for key, own in message.items() if key != "reasoning_content"} | {"content": ""}
            message = message | {"tool_calls": [first]}
        spread.append(message)
        if message["role"] == "tool" and calls:
            spread.append(bare | {"tool_calls": [calls.pop(0)]})
    return spread


class Served:
    def __init__(self, source, variables=None, **data):
        self.tokenizer, self.source = _tokenizer(), with_defaults(source, variables or {}, None, None)
        self.tokenizer.chat_template = self.source
        self.encoder = RecordEncoder.of(
            self.tokenizer, TokenizerSetup([], None, None, "auto"), Data((), **data)
        )
        self.encoder.encoder = _encoder()

    def sequences(self, messages, tools=None):
        return self.encoder.encoded([self.encoder.rendered(Record(None, messages, tools))])[0][0]

    def stretches(self, messages, tools=None):
        """Each run of trained tokens, with the text before it and the text of its whole sequence."""
        found, decode = [], self.tokenizer.decode
        for ids, mask in self.sequences(messages, tools):
            at, ids = 0, ids.tolist()
            for trained, run in groupby(mask):
                end = at + len(list(run))
                found += [(ids[at:end], decode(ids[:at]), decode(ids))] if trained else []
                at = end
        return found

    def trained(self, messages, tools=None):
        return [self.tokenizer.decode(ids) for ids, *_ in self.stretches(messages, tools)]

    def prompts(self, earlier, tools):
        """In each spelling that a client may send."""
        for typed, *spelling in product((False, True), repeat=3):
            turns = [_respelled(message, *spelling) for message in earlier]
            as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
            with suppress(TemplateError, TypeError):
                yield self.tokenizer.apply_chat_template(
                    as_parts if typed else turns,
                    tools,
                    chat_template=self.source,
                    add_generation_prompt=True,
                    tokenize=False,
                )

    def check(self, messages, tools=None):
        """Fails unless both rules hold. A refusal passes through."""
        stretches, decode = self.stretches(messages, tools), self.tokenizer.decode
        replies = [at for at, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
        if len(stretches) > len(replies):
            messages = one_call_a_turn(messages)
            replies = [at for at, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
        assert len(stretches) == len(replies)
        stops, done = self.tokenizer.convert_tokens_to_ids(self.encoder.conversations.template.stops), 0
        for at, (ids, before, text) in zip(replies, stretches, strict=True):
            # The first trained token may reach back into the prompt.
            reach = range(len(before), len(before + decode(ids[:1])))
            assert any(text.startswith(p) and len(p) in reach for p in self.prompts(messages[:at], tools))
            assert set(words(decode(ids))) == set(words(messages[at]))
            assert [token in stops for token in ids] == [False] * (len(ids) - 1) + [True]
            assert text.count("<s>") <= 1
            assert decode(ids).count("</think>") <= 1
            if before.rstrip().endswith("<think>"):
                assert "</think>" in decode(ids)
            for message in messages[done:at]:
                said = [message["content"].rpartition("</think>")[2], message.get("tool_calls")]
                assert set(words(said)) <= set(words(before))
            assert done or set(words(tools)) <= set(words(before))
            done = at + 1
