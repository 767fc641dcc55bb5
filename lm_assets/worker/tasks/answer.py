"""Has a local teacher or judge answer conversations."""

from contextlib import ExitStack, closing
from functools import partial
from itertools import count

from lm_assets.data.images.processor import ImageSetup
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.reply_cache import ReplyCache
from lm_assets.inference.sampler import Sampler
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.progress import Log, Progress
from lm_assets.worker.job import AnswerTask, Job, JobImages
from lm_assets.worker.metrics import PredictMetrics
from lm_assets.worker.tasks.chatting import LocalChat
from lm_assets.worker.tasks.samplers import context_of, stored_model_sampler


def run(job: Job[AnswerTask], group: ProcessGroup, log: Log) -> PredictMetrics:
    task, tokenizer = job.task, job.load_tokenizer()
    kept = ReplyCache(task.run.path, task.run.url)
    waiting = list(kept.missing(task.requests.values()).values())
    images = JobImages(ImageSetup.read("", job.base), [task.pictures], []) if task.pictures else None
    progress, answered = Progress(log, "Answering", len(waiting)), count(1)
    open_sampler = partial(stored_model_sampler, job, group, tokenizer, None, images, task.sampler, log)

    def keep(request: ChatRequest, reply: ChatReply) -> None:
        kept.add([(request, reply)])
        progress.update(next(answered))

    with ExitStack() as stack:

        def sampler_for(longest: int) -> Sampler:
            return stack.enter_context(closing(open_sampler(longest)))

        chat = LocalChat(tokenizer, context_of(job.base), images.setup if images else None)
        chat.answer(waiting, sampler_for, keep)
    return {"examples": len(task.requests), "computed": len(waiting), "fallbacks": fallbacks.reasons()}
