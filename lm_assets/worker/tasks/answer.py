"""Has a local teacher or judge answer conversations."""

from itertools import count
from typing import Any

import numpy as np

from lm_assets.data.images.processor import ImageProcessor, ImageSetup
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import images_of
from lm_assets.data.tokenizing.chat_template import ChatTemplate, probe_call
from lm_assets.data.tokenizing.conversation_layout import Conversations
from lm_assets.data.tokenizing.placeholders import with_placeholders
from lm_assets.data.tokenizing.special_tokens import SpecialTokens
from lm_assets.data.tokenizing.turn_markers import turn_markers
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.reply_cache import ReplyCache
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.inference.sampling import Answer, Request
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.families.context import context_length
from lm_assets.progress import Log, Progress
from lm_assets.worker.job import AnswerTask, Job, JobImages
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.setup import give_images, model_to_score


def run(job: Job[AnswerTask], group: ProcessGroup, log: Log) -> PredictMetrics:
    kept, tokenizer = ReplyCache(job.task.run.path, job.task.run.url), job.load_tokenizer()
    waiting = kept.missing(job.task.requests.values())
    pictures = job.task.pictures
    images = JobImages(ImageSetup.read("", job.base), [pictures], []) if pictures else None
    model = model_to_score(job, None, tokenizer, group, bool(images))
    processor = ImageProcessor(images.setup, tokenizer) if images else None
    chat = _Chat(tokenizer, context_length(model.config.to_dict()) or 1 << 20, processor)
    requests = {}
    for key, asked in waiting.items():
        try:
            requests[key] = chat.prompt(asked)
        except BadRow as fault:
            kept.add([(asked, ChatReply(fault="refused", detail=str(fault)))])
    progress, answered = Progress(log, "Answering", len(requests)), count(1)

    def keep(key: str, answer: Answer) -> None:
        kept.add([(waiting[key], chat.reply(answer, waiting[key].tools))])
        progress.update(next(answered))

    if requests:
        ordered = sorted(requests.items(), key=lambda entry: (-len(entry[1].prompt), entry[1].token_keys))
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests.values())
        generator = Generator.of(model, stop_tokens(model, tokenizer, conversations=True), longest)
        give_images(generator.network, images, tokenizer)
        generator.answer_each(dict(ordered), keep)
    return {"examples": len(job.task.requests), "computed": len(waiting), "fallbacks": fallbacks.reasons()}


class _Chat:
    def __init__(self, tokenizer: Any, context: int, processor: ImageProcessor | None) -> None:
        template, description = ChatTemplate.of(tokenizer), tokenizer.backend_tokenizer.to_str()
        self.tokenizer, self.context, self.processor = tokenizer, context, processor
        template.takes_images = bool(processor)
        markers = turn_markers(template) + ([processor.marker, processor.placeholder] if processor else [])
        self.conversations, self.reader = Conversations(template), ReplyReader(tokenizer)
        # `RecordEncoder` does the same, but imports a library that a worker need not have.
        self.special = SpecialTokens(description, [], markers, "auto")

    def prompt(self, asked: ChatRequest) -> Request:
        ids = self._encode(asked)
        if len(ids) >= self.context:
            raise BadRow(f"its {len(ids):,} tokens fill the context of {self.context:,}")
        limit = min(asked.max_new_tokens, self.context - len(ids))
        media = self.processor.locate(np.array(ids), images_of(asked.messages)) if self.processor else ()
        return Request(ids, limit, asked.temperature or 0.0, (int(asked.key[:15], 16),), media=media)

    def _encode(self, asked: ChatRequest) -> list[int]:
        """A turn marker that a message spells stays text, so that no message can forge a turn."""
        special, messages = self.special, list(map(self.special.hidden_in_message, asked.messages))
        text = self.conversations.prompt(messages, special.hidden(asked.tools)) + self.reader.form.unprompted
        if self.processor:
            (((text, _), _),) = with_placeholders(self.processor, messages, [(text, [])])
        if not special.kept_as_text.in_conversation(asked.messages, asked.tools):
            return self.tokenizer.encode(text, add_special_tokens=False)
        if special.escaped_in(text):
            raise BadRow("it spells a turn marker where the chat template cannot keep that as text")
        return special.encode(text)[0].tolist()

    def reply(self, answer: Answer, tools: list[Any] | None) -> ChatReply:
        opened, finished = self.reader.opens_thought(answer.request.prompt), answer.stop is not None
        parts = self.reader.read(answer.tokens, opened, tools, not finished)
        calls = [probe_call(call.name, call.arguments, at) for at, call in enumerate(parts.calls)]
        message = {"content": parts.content, "reasoning_content": parts.reasoning, "tool_calls": calls}
        return ChatReply.of({"role": "assistant", **message}, finished, len(answer.tokens) + finished)
