"""teacher_answers: one source file's prompts, with a teacher's answers."""

import json
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NotRequired

from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.trajectory import Attempt
from lm_assets.assets.base.answering_model import AnsweringModel, borrowed_assets
from lm_assets.assets.base.base_weights import place
from lm_assets.assets.data.teacher_filter import TeacherAnswer, filter_answers
from lm_assets.assets.data.teacher_rollouts import play_teacher
from lm_assets.backends.backend import FileWork
from lm_assets.data.corpus import RECORDS, CorpusMetrics, read_records, write_records
from lm_assets.data.dataset.index import Prompt
from lm_assets.data.limits import BadRow
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records import prompts
from lm_assets.data.records.record import Message, Record
from lm_assets.data.redaction.masked_answers import check_masked
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.data.rejections import REJECTED, Rejections, rejection
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import FileStage, Node, Nodes, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.evaluation.rewards import Reward
from lm_assets.inference.asking.exchange import ChatRequest
from lm_assets.inference.reply_form import Parts
from lm_assets.progress import printable
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.recipe.schema.answers import Answers
from lm_assets.recipe.schema.named_model import model_label
from lm_assets.store.hashing import hash_value
from lm_assets.worker.job import SamplingServer

_ADVICE = {"cut off": "; raise `answers.max_new_tokens` to ask again for those"}


class AnswerMetrics(CorpusMetrics):
    """Its counts include those of the file's `raw_corpus`, and each answer counts as a row."""

    teacher: NotRequired[str]
    answers_left_out: NotRequired[dict[str, int]]
    """By cause."""
    own_answers_replaced: NotRequired[int]


class TeacherAnswers(AssetKind[AnswerMetrics]):
    name = "teacher_answers"
    description = "One source file's prompts with a teacher's answers. A file with no teacher passes through."
    partitioned = True
    gpu = True
    counted = ("rows_kept", "rows_rejected", "rows_left_out")

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        return ["raw_corpus"] if lineage[0].data.taught else None

    def borrows(self, resolved: ResolvedRecipe) -> list[str]:
        teachers = [source.answered_by for source in resolved.recipe.data.taught.values()]
        return sorted({asset for teacher in teachers for asset in borrowed_assets(resolved, teacher)})

    def file_node(self, graph: Nodes, file: SourceFile, hidden: bool) -> Node:
        corpus, resolved = graph.file_node("raw_corpus", file), graph.resolved
        if not file.source.answered_by:
            stage = FileStage(lambda: _pass_through, 0, portable=True)
            return self.new_node(graph, stage, {"raw_corpus": corpus}, partition=file.partition, gpu=False)
        sampler = SamplingServer.of(file.source.answers.sampler, f"{file.name}: answers.sampler")
        teacher = AnsweringModel(
            graph, f"{file.name}: answered_by", file.source.answered_by, "images" in corpus.inputs, sampler
        )
        job = _TeacherJob(resolved, file, corpus, teacher)
        inputs = {"raw_corpus": corpus, "teacher": teacher.input}
        if job.reward and job.reward.code:
            inputs["reward"] = hash_value(job.reward.code)
        if job.agent:
            inputs["agent"] = job.agent.identity
        if resolved.output_key:
            inputs["output"] = resolved.output_key
        settings = _settings(file.source.answers) | ({"data.system": job.system} if job.system else {})
        node = self.new_node(graph, job.build, inputs, settings, partition=file.partition)
        names = {"teacher": model_label(teacher.model)}
        return replace(node, gpu=bool(teacher.weights), requests=job.count, names=names)


def _settings(answers: Answers) -> dict[str, Any]:
    """The files of a reward and of tools are among the inputs, by their content."""
    reward, sampler = answers.reward and answers.reward.rpartition(":")[2], answers.sampler
    named = replace(answers, reward=reward, sampler=sampler and {"name": sampler["name"]})
    return settings_of("answers", replace(named, **AgentKeys().agent_keys), Answers.keys())


def _pass_through(work: FileWork) -> CorpusMetrics:
    (corpus,) = work.inputs
    for name in (RECORDS, REJECTED):
        place(corpus.path / name, work.folder / name, link=True)
    return corpus.metrics


@dataclass
class _TeacherJob:
    resolved: ResolvedRecipe
    file: SourceFile
    corpus: Node
    teacher: AnsweringModel

    @cached_property
    def reward(self) -> Reward | None:
        name = self.file.source.answers.reward
        return Reward.named(self.resolved.store.project, name, "answers.reward") if name else None

    @cached_property
    def agent(self) -> AgentSpec | None:
        return self.resolved.agent_of(self.file.source.answers, f"{self.file.name}: answers")

    @property
    def system(self) -> str | None:
        return self.resolved.tokenizer.setup.system

    def count(self) -> int | None:
        """The requests that a build would send. A file that is not read yet is read into a scratch folder."""
        if self.agent:  # That depends on the teacher's own replies.
            return None
        with TemporaryDirectory() as scratch, suppress(UserError):  # A build says what is wrong with it.
            if not (stored := self.corpus.stored()):
                assert isinstance(self.corpus.build, FileStage)
                self.corpus.build.prepare()(FileWork(Path(scratch), [], lambda line: None, False))
            rows = self._rows(stored.path if stored else Path(scratch))
            return self.teacher.missing([request for row in rows for request in self._requests(*row)])
        return None

    def build(self, work: Work) -> AnswerMetrics:
        corpus, name, options = work.result(self.corpus), self.file.name, self.file.source.answers
        rows, before = self._rows(corpus.path), corpus.metrics
        if self.reward:  # Before anything is paid for.
            for prompt, _ in rows:
                self.reward.check(prompt)
        replies = self._rollouts(self.agent, rows, work) if self.agent else self._replies(rows, work)
        kept, refused, left_out, causes = [], [], [], Counter[str]()
        for at, (prompt, record) in enumerate(rows):
            samples = replies[at * options.samples : (at + 1) * options.samples]
            exclusions = filter_answers(samples, options, partial(self._score, prompt))
            for number, (reply, exclusion) in enumerate(zip(samples, exclusions, strict=True), 1):
                which = f"the teacher's answer{f' {number} of {len(samples)}' if samples[1:] else ''}"
                try:
                    if exclusion and reply.fault != "refused":
                        causes[exclusion.cause] += 1
                        reason = f"{which} {exclusion.reason}" + (reply.detail and f", with {reply.detail}")
                        left_out.append(rejection(prompt.row, 0, reason, reply.text))
                    else:
                        answered = _answered(record, reply)
                        if misfit := self._misfit(answered):
                            causes["does not fit `output`"] += 1
                            left_out.append(
                                rejection(prompt.row, 0, f"{which} is left out: {misfit}", reply.text)
                            )
                        else:
                            kept.append({"row": prompt.row, **answered.stored()})
                except BadRow as fault:
                    refused.append(rejection(prompt.row, 0, fault, ""))
        shutil.copyfile(corpus.path / REJECTED, work.folder / REJECTED)
        rejections = Rejections(work.folder, name, self.resolved.recipe.data.allow_bad_rows)
        rejections.add(refused)
        rejections.keep(left_out)
        earlier = before["rows_rejected"]
        rejections.check(len(replies) + earlier + before["rows_left_out"], earlier)
        write_records(work.folder, kept, Redactor.of(self.resolved.recipe.data))
        if replaced := sum(prompt.reference is not None for prompt, _ in rows):
            use = "serves only as the reward's reference" if self.reward else "is replaced by the teacher's"
            work.log(printable(f"{name}: {replaced:,} rows hold an answer, which {use}."))
        for cause, count in causes.items():
            work.log(printable(f"{name}: {count:,} answers are left out ({cause}){_ADVICE.get(cause, '')}."))
        return {
            "rows_kept": len(kept),
            "rows_rejected": earlier + len(refused),
            "rows_empty": before["rows_empty"],
            "rows_left_out": before["rows_left_out"] + len(left_out),
            "unused_fields": before["unused_fields"],
            "teacher": model_label(self.teacher.model),
            "answers_left_out": dict(causes),
            "own_answers_replaced": replaced,
        }

    def _replies(self, rows: list[tuple[Prompt, Record]], work: Work) -> list[TeacherAnswer]:
        requests = [request for row in rows for request in self._requests(*row)]
        replies = self.teacher.answer(requests, work, self.corpus)
        return [
            TeacherAnswer([*filter(None, [reply.message])], reply.fault, reply.detail) for reply in replies
        ]

    def _rollouts(
        self, agent: AgentSpec, rows: list[tuple[Prompt, Record]], work: Work
    ) -> list[TeacherAnswer]:
        options = self.file.source.answers
        attempts = [
            Attempt.outside_training(replace(prompt, messages=self._with_system(prompt.messages)), sample)
            for prompt, _ in rows
            for sample in range(options.samples)
        ]
        tools, trajectories = play_teacher(self.teacher, agent, options, attempts, self.corpus, work)
        return [TeacherAnswer.of_rollout(trajectory, tools) for trajectory in trajectories]

    def _score(self, prompt: Prompt, answer: TeacherAnswer) -> float | None:
        """The sum of the environment's reward and `answers.reward`. None where there is neither."""
        rewards = [] if answer.reward is None else [answer.reward]
        if self.reward:
            seen = replace(prompt, messages=answer.conversation(prompt.messages)[:-1])
            rewards.append(self.reward(seen, Parts.of(answer.turns[-1])))
        return sum(rewards) if rewards else None

    def _misfit(self, answered: Record) -> str | None:
        """Respells the answer as `output` has it, or says why it does not fit."""
        rules = replace(self.resolved.output_rules, last_turn=True)
        try:
            rules.conform(answered)
            check_masked(answered, Redactor.of(self.resolved.recipe.data), rules)
        except BadRow as fault:
            return fault.cause
        return None

    def _rows(self, folder: Path) -> list[tuple[Prompt, Record]]:
        rows = []
        for row, _, record in read_records(folder):
            messages, reference, fields = json.loads(prompts.context(record))
            rows.append((Prompt([], messages, reference, fields, self.file.name, row), record))
        return rows

    def _requests(self, prompt: Prompt, record: Record) -> list[ChatRequest]:
        options, messages = self.file.source.answers, self._with_system(prompt.messages)
        asked = messages, record.tools, options.max_new_tokens, options.sampling_temperature
        return [ChatRequest(*asked, sample) for sample in range(options.samples)]

    def _with_system(self, messages: list[Message]) -> list[Message]:
        lacks_it = self.system and messages[0]["role"] != "system"
        return [{"role": "system", "content": self.system}, *messages] if lacks_it else messages


def _answered(record: Record, answer: TeacherAnswer) -> Record:
    if answer.fault:
        raise BadRow(f"the teacher refuses it ({answer.detail}); mend or remove the row")
    messages = answer.conversation(prompts.prompt_and_reference(record)[0])
    return Record(messages=messages, tools=answer.tools or record.tools, task=record.task)
