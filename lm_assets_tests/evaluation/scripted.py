"""Stands in for a model's writing, so that a whole build can be told what the model says."""

from transformers import AutoTokenizer

from lm_assets.inference.generator import Generator


def say(monkeypatch, model, script):
    """Each model answers a prompt that holds a key of `script` with its text. Returns the tokens written."""
    tokenizer, written = AutoTokenizer.from_pretrained(model), []

    def write(generator, answers, watch, arrivals=None):
        for answer in answers:
            prompt = answer.request.prompt
            text = next((text for key, text in script.items() if key in tokenizer.decode(prompt)), "?")
            tokens = tokenizer.encode(text, add_special_tokens=False)
            begun = max(
                size for size in range(len(tokens) + 1) if prompt[len(prompt) - size :] == tokens[:size]
            )
            rest = iter(tokens[begun:])
            while not answer.done:
                if (token := next(rest, None)) is None:
                    answer.stop = tokenizer.eos_token_id
                else:
                    answer.tokens.append(token)
                    written.append(token)
                if watch:
                    watch(answer)

    monkeypatch.setattr(Generator, "write", write)
    return written
