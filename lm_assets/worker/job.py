"""What a worker is asked to do, resolved down to folders and numbers."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.trajectory import Attempt
from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.remote_examples import CACHE, RemoteExamples, RemoteShards
from lm_assets.data.images.processor import ImageSetup
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup, load_tokenizer
from lm_assets.evaluation.rewards import Reward
from lm_assets.recipe.schema import Adapter, Model, Objective, Tracking, Train
from lm_assets.recipe.schema.named_model import Server
from lm_assets.worker import metrics

QUESTIONS, PREDICTIONS, LOGITS = "questions.jsonl", "predictions.jsonl", "logits.npy"
TRAJECTORIES = "trajectories.json"

# vLLM is fast only with large batches, in which one reply can take long, and it needs minutes to restart.
_SAMPLER_DEFAULTS: dict[str, Any] = {"concurrency": 128, "timeout": 1800, "retries": 12}

Metrics = TypeVar("Metrics")


class Task(Generic[Metrics]):
    """What only one kind of job needs, and the type of the metrics that it gives."""


@dataclass(frozen=True)
class LocalShards:
    index: Path
    shards: list[Path]


@dataclass(frozen=True)
class JobImages:
    setup: ImageSetup
    pictures: list[Path]
    """The results that hold the images which the job may have to encode."""
    features: list[Path]
    """The results of `image_features`."""


@dataclass(frozen=True)
class TrainingImages(JobImages):
    train: str
    """The value of `images.train`."""
    largest: int
    """The most placeholders that an image has."""
    resolution: int | None


@dataclass(frozen=True)
class TrainingSet:
    files: LocalShards | RemoteShards
    max_length: int
    attention: str
    tokens: int
    conversations: bool
    names: tuple[str, ...] = ()
    """The file behind each shard."""
    images: TrainingImages | None = None

    def examples(self, split: str) -> Examples:
        if isinstance(files := self.files, RemoteShards):
            return RemoteExamples(files, split, self.max_length, self.names)
        return Examples(files.index, files.shards, split, self.max_length, self.attention, self.names)


@dataclass(frozen=True)
class RunFolder:
    """Where a model's checkpoints and cached predictions go."""

    path: Path
    url: str | None
    """The folder in object storage. If there is one, it is used instead of `path`."""


@dataclass(frozen=True)
class Baseline:
    """The base's validation loss and held-out answer."""

    loss: float
    answer: str | None


@dataclass(frozen=True)
class ModelOutput:
    """What is saved with a model, and the held-out questions on which its confidence is calibrated."""

    spec: OutputSpec
    questions: list[dict[str, Any]]


@dataclass(frozen=True)
class Scoring:
    """How rollouts are rewarded, besides by their environment."""

    objective: Objective = Objective()
    rewards: tuple[Reward, ...] = ()
    """The objective's rules and functions."""
    judge: Path | None = None
    """The weights of its judge, unless a server has them."""


@dataclass(frozen=True)
class SamplingServer:
    """A vLLM server that has the job's base."""

    server: Server
    key: str
    """The recipe key that names it."""

    @classmethod
    def of(cls, value: dict[str, Any] | None, key: str) -> "SamplingServer | None":
        return cls(Server(**_SAMPLER_DEFAULTS | value), key) if value else None


@dataclass(frozen=True)
class CalibrateTask(Task[dict[str, Any]]):
    trained: Path
    output: ModelOutput
    images: JobImages | None = None


@dataclass(frozen=True)
class InitialiseTask(Task[metrics.InitialiseMetrics]):
    pass


@dataclass(frozen=True)
class MergeTask(Task[metrics.MergeMetrics]):
    trained: Path
    probe: str
    dtype: str


@dataclass(frozen=True)
class LogitsTask(Task[dict[str, Any]]):
    """Writes the logits of the job's `base` at each token: in fp32, then with each layer rounded to bf16."""

    tokens: tuple[int, ...]


@dataclass(frozen=True)
class EncodeTask(Task[dict[str, int]]):
    setup: ImageSetup
    pictures: Path
    packs: dict[str, list[str]]
    """The files to write, each with the images whose features it holds."""
    run: RunFolder


@dataclass(frozen=True)
class DecomposeTask(Task[metrics.SvdMetrics]):
    data: TrainingSet


@dataclass(frozen=True)
class TrainTask(Task[metrics.TrainingMetrics]):
    data: TrainingSet
    run: RunFolder
    tracking: Tracking
    name: str
    base_name: str
    base_revision: str | None
    baseline: Baseline | None
    """Given where an earlier run has already measured it."""
    svd: Path | None
    svd_file: Path | None
    objective: Objective = Objective()
    reference: Path | None = None
    """The result of `reference_scores`."""
    rewards: tuple[Reward, ...] = ()
    judge: Path | None = None
    agent: AgentSpec | None = None
    teacher: Path | None = None
    starting_adapter: Path | None = None
    output: ModelOutput | None = None


@dataclass(frozen=True)
class ReferenceTask(Task[metrics.ReferenceMetrics]):
    data: TrainingSet
    run: RunFolder
    form: str
    """Identifies all that a cached score depends on, besides its model and tokens."""
    rows: int | None
    """How many training rows the run reaches, unless it reaches all."""
    mismatches: bool
    starting_adapter: Path | None = None


@dataclass(frozen=True)
class PredictTask(Task[metrics.PredictMetrics]):
    trained: Path | None
    questions: Path
    run: RunFolder
    form: str
    """Identifies all that a cached prediction depends on, besides its model and question."""
    images: JobImages | None = None
    sampler: SamplingServer | None = None


@dataclass(frozen=True)
class PlayTask(Task[metrics.PredictMetrics]):
    trained: Path | None
    agent: AgentSpec
    attempts: tuple[Attempt, ...]
    max_new_tokens: int
    temperature: float
    run: RunFolder
    form: str
    """Identifies all that a kept trajectory depends on, besides its model and the fields here."""
    scoring: Scoring | None
    images: JobImages | None = None
    sampler: SamplingServer | None = None


@dataclass(frozen=True)
class AnswerTask(Task[metrics.PredictMetrics]):
    requests: dict[str, Any]
    """Each `ChatRequest`, by its key."""
    run: RunFolder
    """Where the replies are kept."""
    pictures: Path | None = None
    """The result that holds the requests' images. The job's `base` then has its processor's files."""
    sampler: SamplingServer | None = None


@dataclass(frozen=True)
class HarnessTask(Task[metrics.HarnessMetrics]):
    trained: Path | None
    name: str
    shots: int | None
    limit: int | None
    project: Path | None
    """The project folder, for a task that the user has defined there."""
    chat_template: bool = False


AnyTask = TypeVar("AnyTask", bound=Task[Any], covariant=True)


@dataclass(frozen=True)
class Job(Generic[AnyTask]):
    task: AnyTask
    output: Path
    base: Path
    tokenizer_folder: Path
    tokenizer: TokenizerSetup
    model: Model
    train: Train
    adapter: Adapter | None

    def load_tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer_folder, self.tokenizer)

    def moved(
        self,
        output: Path,
        read: Callable[[Path], Path],
        run: Callable[[Path], Path],
        root: Path | None = None,
    ) -> "Job[AnyTask]":
        """The job as another machine sees it. `read` places what it reads, and `run` its run folder.

        `root` is that machine's store folder, if it does not share this one's.
        """

        def move(value: Any) -> Any:
            if isinstance(value, RunFolder):
                return replace(value, path=run(value.path))
            if isinstance(value, RemoteShards) and root:
                return replace(value, cache=replace(value.cache, path=root / CACHE))
            if isinstance(value, Task | TrainingSet | JobImages | LocalShards | Scoring) and is_dataclass(
                value
            ):
                return replace(value, **{key: move(item) for key, item in vars(value).items()})
            if isinstance(value, list):
                return list(map(move, value))
            return read(value) if isinstance(value, Path) else value

        folders = {"base": read(self.base), "tokenizer_folder": read(self.tokenizer_folder)}
        return replace(self, task=move(self.task), output=output, **folders)  # type: ignore[arg-type]
