"""A stored model's greedy answers to prompts, under its `output`."""

from collections.abc import Callable
from contextlib import suppress

from lm_assets.data.limits import BadRow
from lm_assets.inference.sampling import Answer, Request
from lm_assets.progress import Log, Progress
from lm_assets.reports.training_rows import TrainingRow, reply_text
from lm_assets.serving.chat_model import ChatModel, Prompt, Reply

_MAX_TOKENS = 256
_SAVED_AT_ONCE = 64


def answer_rows(model: ChatModel, rows: list[TrainingRow], keep: Callable[[dict], None], log: Log) -> None:
    """Gives `keep` the answers by their rows' ids, some at a time. A prompt that it cannot take has None."""
    progress = Progress(log, "Answering", len(rows))
    for start in range(0, len(rows), _SAVED_AT_ONCE):
        some, prompts = rows[start : start + _SAVED_AT_ONCE], {}
        for row in some:
            with suppress(BadRow):
                prompts[row.id] = model.held(model.prompt(row.prompt, row.record.tools), model.output)
        answers = dict(zip(prompts, greedy_answers(model, list(prompts.values())), strict=True))
        texts = {name: answer_text(model, prompts[name], answer) for name, answer in answers.items()}
        keep({row.id: texts.get(row.id) for row in some})
        progress.update(start + len(some))


def greedy_answers(model: ChatModel, prompts: list[Prompt]) -> list[Answer]:
    """The prompts are those of `ChatModel.held`."""
    requests = [
        model.request(p, Request(p.ids, min(_MAX_TOKENS, model.context - len(p.ids)))) for p in prompts
    ]
    return model.generator.answer(requests)


def answer_text(model: ChatModel, prompt: Prompt, answer: Answer) -> str:
    """It has no reasoning, and ends in [...] if it was cut off."""
    parts = Reply(model, prompt).add(answer.tokens, last=True)
    text = reply_text(parts.content, (call._asdict() for call in parts.calls))
    return text if answer.stop is not None else f"{text} [...]"
