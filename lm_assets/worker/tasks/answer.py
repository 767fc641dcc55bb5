"""Has a local teacher or judge answer conversations."""

from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.conversation_layout import Conversations
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.kept_replies import KeptReplies
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Answer, Request
from lm_assets.models import fallbacks
from lm_assets.models.context import context_length
from lm_assets.models.process_group import ProcessGroup
from lm_assets.progress import Log, Progress
from lm_assets.worker.job import AnswerTask, Job
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.setup import model_to_score


def run(job: Job[AnswerTask], group: ProcessGroup, log: Log) -> PredictMetrics:
    kept, tokenizer = KeptReplies(job.task.run.path, job.task.run.url), job.load_tokenizer()
    waiting = kept.missing(job.task.requests.values())
    model = model_to_score(job, None, tokenizer, group)
    context = context_length(model.config.to_dict()) or 1 << 20
    conversations = Conversations(ChatTemplate.of(tokenizer))
    asked: dict[int, ChatRequest] = {}
    requests = []
    for own in waiting.values():
        try:
            requests.append(request := _tokenized(own, conversations, tokenizer, context))
            asked[id(request)] = own
        except BadRow as fault:
            kept.add([(own, ChatReply(fault="refused", detail=str(fault)))])
    progress = Progress(log, "Answering", len(requests))

    def watch(answer: Answer) -> None:
        if answer.done:
            message = {"role": "assistant", "content": tokenizer.decode(answer.tokens)}
            finished = answer.stop is not None
            reply = ChatReply.of(message, finished, len(answer.tokens) + finished)
            kept.add([(asked.pop(id(answer.request)), reply)])
            progress.update(len(requests) - len(asked))

    if requests:
        requests.sort(key=lambda request: (-len(request.prompt), request.prompt))
        longest = max(len(request.prompt) + request.room for request in requests)
        Generator.of(model, stop_tokens(model, tokenizer, conversations=True), longest).answer(
            requests, watch
        )
    return {"examples": len(job.task.requests), "computed": len(waiting), "fallbacks": fallbacks.reasons()}


def _tokenized(request: ChatRequest, conversations: Conversations, tokenizer: Any, context: int) -> Request:
    ids = tokenizer.encode(conversations.prompt(request.messages, request.tools), add_special_tokens=False)
    if len(ids) >= context:
        raise BadRow(f"its {len(ids):,} tokens fill the context of {context:,}")
    room = min(request.max_new_tokens, context - len(ids))
    return Request(ids, room, request.temperature or 0.0, (int(request.key[:15], 16),))
