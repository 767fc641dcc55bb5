"""Has a local teacher or judge answer conversations."""

from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.chat_template import ChatTemplate, probe_call
from lm_assets.data.tokenizing.conversation_layout import Conversations
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.reply_cache import ReplyCache
from lm_assets.inference.reply_form import ReplyForm
from lm_assets.inference.sampling import Answer, Request
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.families.context import context_length
from lm_assets.progress import Log, Progress
from lm_assets.worker.job import AnswerTask, Job
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.setup import answer_all, model_to_score


def run(job: Job[AnswerTask], group: ProcessGroup, log: Log) -> PredictMetrics:
    kept, tokenizer = ReplyCache(job.task.run.path, job.task.run.url), job.load_tokenizer()
    waiting = kept.missing(job.task.requests.values())
    model = model_to_score(job, None, tokenizer, group)
    chat = _Chat(tokenizer, context_length(model.config.to_dict()) or 1 << 20)
    texts, requests = {}, {}
    for key, asked in waiting.items():
        try:
            texts[key], requests[key] = chat.prompt(asked)
        except BadRow as fault:
            kept.add([(asked, ChatReply(fault="refused", detail=str(fault)))])
    progress = Progress(log, "Answering", len(requests))

    def keep(key: str, answer: Answer) -> None:
        kept.add([(waiting[key], chat.reply(answer, texts.pop(key), waiting[key].tools))])
        progress.update(len(requests) - len(texts))

    if requests:
        ordered = sorted(requests.items(), key=lambda entry: (-len(entry[1].prompt), entry[1].prompt))
        answer_all(model, tokenizer, dict(ordered), keep)
    return {"examples": len(job.task.requests), "computed": len(waiting), "fallbacks": fallbacks.reasons()}


class _Chat:
    def __init__(self, tokenizer: Any, context: int) -> None:
        template = ChatTemplate.of(tokenizer)
        self.tokenizer, self.context = tokenizer, context
        self.conversations, self.form = Conversations(template), ReplyForm(template)
        self.stray = self.form.stray_tokens(tokenizer)

    def prompt(self, asked: ChatRequest) -> tuple[str, Request]:
        text = self.conversations.prompt(asked.messages, asked.tools) + self.form.unprompted
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        if len(ids) >= self.context:
            raise BadRow(f"its {len(ids):,} tokens fill the context of {self.context:,}")
        limit = min(asked.max_new_tokens, self.context - len(ids))
        return text, Request(ids, limit, asked.temperature or 0.0, (int(asked.key[:15], 16),))

    def reply(self, answer: Answer, prompt: str, tools: list[Any] | None) -> ChatReply:
        text = self.tokenizer.decode([token for token in answer.tokens if token not in self.stray])
        parts = self.form.parts(text, self.form.thoughts.opened_by(prompt), tools, complete=True)
        calls = [probe_call(call.name, call.arguments, at) for at, call in enumerate(parts.calls)]
        message = {"content": parts.content, "reasoning_content": parts.reasoning, "tool_calls": calls}
        finished = answer.stop is not None
        return ChatReply.of({"role": "assistant", **message}, finished, len(answer.tokens) + finished)
