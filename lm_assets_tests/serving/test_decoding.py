"""A reply's text as its tokens come, with a tokenizer that spells unknown characters in bytes."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models

from lm_assets.inference.reply_form import Parts
from lm_assets.serving.chat_model import Prompt, Reply

PIECES = ["▁a", "▁b", "<0xC3>", "<0xA9>", "<0xFF>", "<hidden>"]
A, B, LEAD, TRAIL, STRAY, HIDDEN = range(6)


@pytest.mark.parametrize(
    ("tokens", "texts"),
    [
        ([A, HIDDEN, B], ["a", "a", "a b"]),
        ([A, LEAD, TRAIL, B], ["a", "a", "aé", "aé b"]),
        ([A, LEAD, TRAIL, LEAD], ["a", "a", "aé", "aé�"]),
        ([A, LEAD, TRAIL, STRAY, B, A], ["a", "a", "aé", "aé", "aé� b", "aé� b a"]),
    ],
    ids=["a hidden token", "a split character", "cut off within one", "a stray byte"],
)
def test_text_only_grows_and_no_byte_breaks_it(tokens, texts):
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(PIECES)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    form = SimpleNamespace(parts=lambda text, *_: Parts(content=text))
    model = SimpleNamespace(tokenizer=tokenizer, format=SimpleNamespace(hidden_tokens={HIDDEN}), form=form)
    reply = Reply(model, Prompt([], None, False, ""))
    assert [reply.add([token], at == len(tokens)).content for at, token in enumerate(tokens, 1)] == texts
