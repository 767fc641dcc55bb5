"""Training from shards that another machine put in real S3 storage. A proxy counts what is fetched."""

import json
import random
import threading
from itertools import count

import pyarrow as pa
import pytest

from lm_assets.assets.data.example_table import example_table, remote_shards
from lm_assets.assets.data.training_set import members
from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.remote_examples import RemoteExamples, read_ahead
from lm_assets.data.readers.finding import SAMPLES
from lm_assets.data.tokenizing.shards import TOKENS
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.training.loop import Loop
from lm_assets_tests.project import ORDERS, Project, json_lines, losses
from lm_assets_tests.storage import bucket, environment, proxy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

DATA = ("raw_corpus", "packed_shards", "training_set", "example_table")
FORECASTS, PAIRS, SUMS = (
    json_lines(SAMPLES / f"{own}.jsonl") for own in ("forecasts", "order_pairs", "sums")
)
# From one forecast to many blocks long.
TEXTS = [
    {
        "text": " ".join(
            row["text"] for row in random.Random(n).sample(FORECASTS, 1 + n % 3 + 20 * (n % 25 == 0))
        )
    }
    for n in range(50)
]
THUMBS = [
    {"prompt": p["prompt"], "completion": p["chosen"], "label": n % 2 == 0} for n, p in enumerate(PAIRS)
]
PLAIN = {"adapter": {"init": "default"}}
GRPO = {"type": "grpo", "rewards": ["rewards.py:short"], "generations": 2, "max_new_tokens": 4}


class Traffic:
    def __init__(self, files):
        self.files, self.fetches = files, []
        self.meddle = lambda path, body: body

    def passing(self, path, body):
        self.fetches.append((path, len(body)))
        return self.meddle(path, body)

    def fetched(self, *assets):
        """The sizes of what came from these assets' files. Their manifests count too."""
        return [size for path, size in self.fetches if any(f"/results/{own}/" in path for own in assets)]


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    with bucket(tmp_path_factory.mktemp("s3")) as server:
        traffic = Traffic(server.files)
        with proxy(server, fetched=traffic.passing) as variables, environment(variables):
            yield traffic


class Team:
    """`builder` puts the data in storage, `trainer` has none of it, and `alone` has no storage."""

    def __init__(self, folder, model, storage):
        self.storage, self.root = storage, f"models/{folder.name}"
        self.builder, self.trainer, self.alone = (Project(folder / name, model) for name in "abc")

    def prepare(self, files, **settings):
        """The trainer's cache gets a tenth of the shards' size."""
        for project in (self.builder, self.trainer, self.alone):
            for number, rows in enumerate(files):
                project.write(f"data/{number}.jsonl", rows)
            project.recipe(**settings).write("rewards.py", (SAMPLES / "sums_rewards.py").read_text())
        self.builder.write("lm_assets.yaml", f"store: s3://{self.root}")
        self.builder.build(asset="training_set")
        self.cache_bytes = sum(map(self.storage.files.size, self.objects("packed_shards"))) // 10
        chosen = {"store": f"s3://{self.root}", "shard_cache_gb": self.cache_bytes / 1e9}
        self.trainer.write("lm_assets.yaml", json.dumps(chosen))
        self.storage.fetches.clear()

    def objects(self, asset):
        return [*filter(is_data, self.storage.files.find(f"{self.root}/results/{asset}"))]

    def trains_alike(self):
        ours, expected = self.trainer.build(), self.alone.build()
        assert (ours.fingerprint, losses(ours)) == (expected.fingerprint, losses(expected))
        weights = [(own.path / "adapter_model.safetensors").read_bytes() for own in (ours, expected)]
        assert weights[0] == weights[1]
        return ours.metrics

    def kept_to_the_cache(self):
        store = self.trainer.path / ".lm_assets"
        held = [
            path for asset in ("raw_corpus", "packed_shards") for path in store.glob(f"results/{asset}/*")
        ]
        return not held and 0 < (store / "example_cache").stat().st_size <= self.cache_bytes


@pytest.fixture
def team(tmp_path, llama, storage):
    yield Team(tmp_path, llama, storage)
    storage.meddle = lambda path, body: body


def is_data(path):
    return path.endswith((TOKENS, ".table"))


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ([TEXTS * 3], {"data": {"max_length": 256, "validation": 4}, "adapter": {"eva": {"tokens": 2048}}}),
        ([ORDERS[:120], ORDERS[120:240]], {"data": {"validation": 8}, **PLAIN}),
    ],
    ids=["blocks of one shard with the SVD pass", "short conversations"],
)
def test_a_tenth_of_the_cache_gives_the_same_weights_for_under_twice_the_bytes(
    team, in_process, files, settings
):
    team.prepare(files, train={"steps": None, "epochs": 1, "batch_size": 24}, **settings)
    metrics = team.trains_alike()
    assert team.kept_to_the_cache()
    assert 4 * metrics["tokens"] < sum(team.storage.fetched(*DATA)) <= 2 * 4 * metrics["tokens"]


def test_two_processes_fetch_a_small_part_of_a_set_once_between_them(team):
    train = {"steps": 4, "batch_size": 8, "processes": 2}
    team.prepare([TEXTS * 20], data={"max_length": 256}, train=train, **PLAIN)
    (shard,) = team.objects("packed_shards")
    trained = 4 * team.trains_alike()["tokens"]
    assert team.kept_to_the_cache() and trained < team.storage.files.size(shard) / 10
    by_workers = [size for path, size in team.storage.fetches if is_data(path)]
    assert trained < sum(by_workers) < 1.1 * trained and len(by_workers) <= 3 * 32


@pytest.mark.parametrize(
    ("rows", "objective", "passes"),
    [(PAIRS, {"type": "dpo"}, 2), (THUMBS, {"type": "kto"}, 5), (SUMS, GRPO, 2)],
    ids=["dpo", "kto", "grpo"],
)
def test_other_objectives_fetch_only_the_rows_that_they_reach(team, in_process, rows, objective, passes):
    team.prepare([rows], data={"validation": 2}, train={"steps": 2}, objective=objective, **PLAIN)
    team.trains_alike()
    assert team.kept_to_the_cache()
    # Each pass over ten rows is at most one request for each row, and the cache then saves most.
    assert 10 <= sum(path.endswith(TOKENS) for path, _ in team.storage.fetches) <= 10 * passes


def seen(examples):
    return [[(own.ids.tolist(), own.mask.tolist(), own.side) for own in row] for row in examples]


def opened(project, split, rewrite=lambda shard: shard):
    """A split as it is read from the project's folder, and from storage."""
    graph = project.graph()
    store, index, data = graph.resolved.store, graph.node("training_set").stored(), graph.recipe.data
    shards = [entry.shard.stored() for entry in members(graph, index)]
    names, length = [str(place) for place in range(len(shards))], graph.resolved.max_length
    local = Examples(index.path, [shard.path for shard in shards], split, length, data.attention, names)
    shards = list(map(rewrite, shards))
    stored = remote_shards(store, example_table(store, index, shards, data.attention, print), shards)
    return local, RemoteExamples(stored, split, length, names)


@pytest.mark.parametrize(
    ("files", "data", "objective"),
    [
        ([TEXTS[:8], FORECASTS[:20], ORDERS[:6]], {"max_length": 150}, {}),
        (
            [TEXTS[:4], FORECASTS[:8] * 2],
            {"max_length": 200, "attention": "block", "deduplicate": "exact"},
            {},
        ),
        ([TEXTS[:4]], {"max_length": 150, "packing": "windows"}, {}),
        ([PAIRS[:10]], {"max_length": 64}, {"type": "dpo"}),
        ([SUMS[:5], SUMS[5:10]], {}, GRPO),
    ],
    ids=["mixed", "blocks with gaps", "windows", "pairs", "prompts"],
)
def test_every_example_is_the_same_from_storage(team, files, data, objective):
    team.prepare(files, data=data | {"validation": 2}, objective=objective, **PLAIN)
    for split in ("train", "validation"):
        local, remote = opened(team.builder, split)
        assert seen(remote) == seen(local) != []
        if objective == GRPO:
            assert [*map(remote.prompt, range(len(local)))] == [*map(local.prompt, range(len(local)))]


def test_a_shard_in_the_first_format_is_read_and_gets_a_new_table(team):
    team.prepare([ORDERS[:10]])
    store = team.builder.graph().resolved.store

    def in_first_format(shard):
        table = pa.ipc.open_file(shard.path / TOKENS).read_all()
        table = table.select(["row", "hash", "chat", "length", "targets", "input_ids", "loss_mask"])

        def write(folder):
            with pa.ipc.new_file(folder / TOKENS, table.schema) as out:
                out.write_table(table, max_chunksize=3)
            return {}

        return store.build({"asset": "packed_shards", "fingerprint": "first"}, write)

    local, remote = opened(team.builder, "train", in_first_format)
    assert seen(remote) == seen(local)


def test_what_the_cache_holds_is_not_fetched_again(team):
    team.prepare([ORDERS[:10]])
    for expected in (10, 0):
        local, remote = opened(team.builder, "train")
        team.storage.fetches.clear()
        batches = read_ahead(remote, [range(5), range(5, 10)], ProcessGroup(None))
        assert seen(remote[at] for batch in batches for at in batch) == seen(local)
        assert len(team.storage.fetched("packed_shards")) == expected


def test_later_steps_are_fetched_while_a_step_runs(team, in_process, monkeypatch):
    team.prepare([ORDERS[:60]], **PLAIN)
    stepping, arrived, apply, numbers = threading.Event(), threading.Event(), Loop.apply, count(1)

    def meddle(path, body):
        """The fourth step's tokens are asked for by the time that the first has begun, and no later one's."""
        if path.endswith(TOKENS) and next(numbers) == 16:
            assert stepping.wait(120)
            arrived.set()
        return body

    def watched(loop, step, work):
        stepping.set()
        assert arrived.wait(120)
        assert step > 1 or sum(path.endswith(TOKENS) for path, _ in team.storage.fetches) == 16
        return apply(loop, step, work)

    team.storage.meddle = meddle
    monkeypatch.setattr(Loop, "apply", watched)
    assert team.trainer.build().metrics["steps"] == 8


def test_an_outage_and_damage_on_the_way_are_ridden_out(team, in_process):
    team.prepare([ORDERS[:60]], **PLAIN)
    numbers = count()

    def meddle(path, body):
        number = next(numbers) if is_data(path) else -1
        return None if 30 <= number < 60 else body[::-1] if number in (2, 12, 13) else body

    team.storage.meddle = meddle
    team.trains_alike()
    assert team.trainer.built == ["base_weights", "lora_adapter"] and next(numbers) > 60


@pytest.mark.parametrize("asset", ["packed_shards", "example_table"])
def test_damage_in_storage_is_never_trained_on_and_is_replaced(team, in_process, asset):
    team.prepare([ORDERS[:32]], **PLAIN)
    name = team.objects(asset)[0]
    whole = team.storage.files.cat(name)
    middle = len(whole) // 2
    team.storage.files.pipe(name, whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
    team.trains_alike()
    assert any(f"{name} is damaged" in line for line in team.trainer.log)
    assert team.storage.files.cat(name) == whole


def test_data_that_was_built_before_there_was_storage_gets_its_table_and_gc_keeps_that(team):
    for project in (team.builder, team.trainer):
        project.recipe()
    team.builder.build(asset="training_set")
    team.builder.write("lm_assets.yaml", f"store: s3://{team.root}")
    team.builder.build(asset="training_set")
    team.builder.command("gc", "--delete")
    assert len(team.objects("example_table")) == 2
    team.trainer.write("lm_assets.yaml", f"store: s3://{team.root}")
    team.storage.fetches.clear()
    team.trainer.build(asset="training_set")
    team.trainer.command("plan")
    assert not any(is_data(path) for path, _ in team.storage.fetches)
