"""Sets up what a job's rollouts need: an environment, and the rewards with any judge."""

from functools import cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from lm_assets.agents.scoring import Ask, Scorer
from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.tools.environment import Environment
from lm_assets.agents.transcript import TurnFormat
from lm_assets.errors import UserError
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.reply_cache import ReplyCache
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampler import LocalSampler, Sampler
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import load_model
from lm_assets.progress import Log
from lm_assets.recipe.schema.named_model import Server, server_of
from lm_assets.store.hashing import hash_value
from lm_assets.worker.job import Job, JobImages, RunFolder, Scoring
from lm_assets.worker.tasks.chatting import LocalChat
from lm_assets.worker.tasks.samplers import context_of

_JUDGE_KEY = "objective.judge"


def open_environment(
    spec: AgentSpec, scoring: Scoring | None, tokenizer: Any, images: JobImages | None, log: Log
) -> tuple[Environment, TurnFormat]:
    """The caller closes the environment. With `scoring`, something must give a reward."""
    environment = Environment(spec, log)
    try:
        if scoring and not scoring.objective.rewards:
            environment.require_reward(", or list rewards in `objective.rewards`" * (spec.key == "objective"))
        turns = TurnFormat(
            tokenizer,
            environment.definitions,
            spec.special_tokens,
            spec.allow_dropping,
            images.setup if images else None,
        )
        turns.check()
    except BaseException:
        environment.close()
        raise
    return environment, turns


def create_scorer(job: Job[Any], scoring: Scoring, run: RunFolder, group: ProcessGroup, log: Log) -> Scorer:
    judge: Ask | None = None
    if server := server_of(scoring.objective.judge):
        name = f"judge-{hash_value([server.address, server.name, server.extra_body])}-{group.process_rank}"
        judge = _served_judge(server, ReplyCache(run.path, run.url, name), log)
    elif scoring.judge:
        judge = _local_judge(job, scoring.judge, group)
    return Scorer(scoring.objective, scoring.rewards, judge)


def _served_judge(server: Server, kept: ReplyCache, log: Log) -> Ask:
    """Its replies are kept with the run, so that none is paid for twice."""
    from lm_assets.inference.asking.server_run import ServerRun

    def ask(requests: list[ChatRequest]) -> list[ChatReply]:
        missing, unkept = list(kept.missing(requests).values()), {}
        if missing:
            unkept = ServerRun(server, _JUDGE_KEY, kept, log).ask(missing, len(missing) < len(requests))
            kept.compact()
        return [kept.get(request) or unkept[request.key] for request in requests]

    return ask


def _local_judge(job: Job[Any], folder: Path, group: ProcessGroup) -> Ask:
    trusted, context = job.model.trust_remote_code, context_of(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    if not tokenizer.chat_template:
        raise UserError(f"{_JUDGE_KEY}: has no chat template; name a chat model.")
    model = load_model(folder, torch_dtype(job.train.precision), group.device, trusted=trusted)
    chat, stops = LocalChat(tokenizer, context), stop_tokens(model, tokenizer, conversations=True)

    @cache
    def sampler() -> Sampler:
        return LocalSampler(Generator.of(model.requires_grad_(False).eval(), stops, context))

    def ask(requests: list[ChatRequest]) -> list[ChatReply]:
        replies, distinct = dict[str, ChatReply](), {request.key: request for request in requests}
        chat.answer(
            [*distinct.values()], lambda _: sampler(), lambda ask, reply: replies.update({ask.key: reply})
        )
        return [replies[request.key] for request in requests]

    return ask
