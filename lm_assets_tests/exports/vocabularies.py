"""Tokenizers that llama.cpp knows: SmolLM2's, and SentencePiece models learned from the bundled samples."""

import io
from functools import cache

import sentencepiece
from tokenizers import AddedToken
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer
from transformers.tokenization_utils_base import generate_merges

from lm_assets.data.readers.finding import SAMPLES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TURNS = (
    "{{ bos_token }}{% for m in messages %}OPEN{{ m.role }}\n{{ m.content }}CLOSE\n{% endfor %}"
    "{% if add_generation_prompt %}OPENassistant\n{% endif %}"
)


def turns(opening, closing):
    return _TURNS.replace("OPEN", opening).replace("CLOSE", closing)


@cache
def smollm2():
    return AutoTokenizer.from_pretrained(SMOLLM2)


@cache
def learned(gemma):
    model = io.BytesIO()
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_piece": "<pad>", "pad_id": 3} if gemma else {}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((SAMPLES / "orders.jsonl").read_text().splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        add_dummy_prefix=not gemma,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **names,
    )
    return model.getvalue()


def pieces(style):
    """In the style of `gemma`, `llama` or `phi3`."""
    model = sentencepiece.SentencePieceProcessor(model_proto=learned(style == "gemma"))
    vocab = {model.id_to_piece(index): index for index in range(len(model))}
    kind = GemmaTokenizer if style == "gemma" else LlamaTokenizer
    tokenizer = kind(vocab=vocab, merges=generate_merges(vocab))
    tokenizer.add_bos_token = True
    markers = [AddedToken(name, rstrip=style == "phi3", normalized=False) for name in ("<|turn|>", "<|end|>")]
    tokenizer.add_tokens(["<|endoftext|>", *markers], special_tokens=True)
    if style == "phi3":
        tokenizer.chat_template = turns("<|turn|>\n", "<|end|>")
    else:
        tokenizer.chat_template = turns("<|turn|>", "<|end|>")
    return tokenizer
