"""image_features: what the frozen tower makes of each of one source file's images.

Stored features equal those that a step would encode, so they are in no model's fingerprint.
"""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NotRequired, TypedDict
from weakref import WeakKeyDictionary

from lm_assets.assets.base.base_weights import place
from lm_assets.assets.data.packed_shards import shard_corpus
from lm_assets.data.images.packs import Packs, divide_into_packs, pack_name, write_pack
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.tokenizing.shards import Shard
from lm_assets.engine.deferred import DeferredNode
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import FileStage, Node, Nodes, ResultOf, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.engine.resolve.recorded import RecordedRecipe
from lm_assets.errors import UserError
from lm_assets.models.vision.costs import TowerShape
from lm_assets.progress import Log, Notice
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.worker.job import EncodeTask, TrainingImages

NAME = "image_features"
_INDEX = "packs.json"
_SHARE_OF_FREE_DISK = 0.8
_NO_ROOM = "they would not fit on this disk, so its images are encoded as each step runs"
_room: WeakKeyDictionary[ResolvedRecipe, float] = WeakKeyDictionary()
"""The bytes of disk that are left for the features of a recipe's further files."""


class FeatureMetrics(TypedDict):
    images: int
    encoded: NotRequired[int]
    reused: NotRequired[int]
    size_gb: NotRequired[float]


class ImageFeatures(AssetKind[FeatureMetrics]):
    name = NAME
    description = "What the frozen vision tower makes of one source file's images. Each is encoded once."
    partitioned = gpu = True
    counted = ("images", "encoded", "reused")

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        return None if lineage[0].trains_vision else ["packed_shards", "base_weights"]

    def is_present(self, resolved: ResolvedRecipe) -> bool:
        return resolved.seems_to_have_images

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return settings_of("model", recipe.model, ("quantize",))

    def file_node(self, graph: Nodes, file: SourceFile, hidden: bool) -> Node:
        shard = graph.file_node("packed_shards", file, hidden)
        named: dict[str, Any] = {"partition": file.partition, "hidden": hidden}
        if "processor" not in shard.inputs or not (file.split or hidden):
            nothing = FileStage(lambda: _no_features, 0, portable=True)
            return self.new_node(graph, nothing, {"packed_shards": shard}, gpu=False, **named)
        return self.node_for(graph, shard, **named)

    def node_for(self, graph: Nodes, source: Node, **named: Any) -> Node:
        """The features of the images in a shard, or in an evaluation's questions."""
        resolved = graph.resolved
        form = {"train.precision": resolved.precision, "processor": source.inputs["processor"]}
        if resolved.precision != "fp32":  # An adapter's frozen base is rounded, and a trained one is not.
            form["weights"] = resolved.precision if resolved.recipe.adapter else "fp32"
        inputs = {source.asset: source, "base_weights": graph.node("base_weights")}
        node = self.new_node(graph, lambda work: _build(node, source, work), inputs, form, **named)

        def resolve(result_of: ResultOf, log: Log) -> Node:
            if node.stored() or _take_room(resolved, feature_bytes(resolved, result_of(source).metrics)):
                return node
            return replace(node, settings=node.settings | {"stored": False}, build=_no_features, gpu=False)

        return DeferredNode(self, graph, node.settings, inputs, resolver=resolve, **named)

    def remarks(self, node: Node) -> list[str]:
        if not (shard := node.inputs["packed_shards"].stored()) or not shard.metrics.get("images"):
            return []
        metrics, size = shard.metrics, feature_bytes(node.graph.resolved, shard.metrics)
        counts = f"{metrics['images']:,} images have {metrics['feature_tokens']:,} tokens"
        how = "only those never encoded before are encoded" if is_stored(node) else _NO_ROOM
        return [f"{counts}, and {size / 1e6:,.1f} MB of features", how]

    def used(self, node: Node, result_of: ResultOf, log: Log) -> None:
        if not is_stored(node):
            log(Notice(f"{node.label} holds no features: {_NO_ROOM}."))


def feature_nodes(graph: Nodes) -> list[Node]:
    """What a job that runs the training set through the model waits for."""
    resolved = graph.resolved
    if resolved.recipe.trains_vision or not resolved.has_images:
        return []
    return [graph.file_node(NAME, file) for file in resolved.sources]


def may_change_tower(recipe: Recipe) -> bool:
    """Whether its trained model may give other features than the base does."""
    return bool(recipe.trains_vision or (recipe.adapter and recipe.adapter.start_from))


def is_stored(node: Node) -> bool:
    """False where a file's features would not fit on disk. Its shard must be built."""
    return (node.resolve() if isinstance(node, DeferredNode) else node).settings.get("stored", True)


def feature_bytes(resolved: ResolvedRecipe, metrics: Any) -> int:
    """From the metrics of a shard, or of a training set."""
    return TowerShape.of(resolved.config).feature_bytes(metrics.get("feature_tokens", 0), resolved.precision)


def training_images(graph: Nodes, shards: list[Result]) -> TrainingImages | None:
    """What a job needs of these shards' images. The images themselves go only where it may encode some."""
    resolved, recipe, store = graph.resolved, graph.resolved.recipe, graph.resolved.store
    if not (shards := [shard for shard in shards if shard.metrics.get("images")]):
        return None
    if isinstance(resolved, RecordedRecipe):
        fingerprints = resolved.image_features
    else:
        fingerprints = [node.fingerprint for node in feature_nodes(graph)]
    results = (store.find(NAME, fingerprint) for fingerprint in fingerprints)
    features = {r.manifest["inputs"]["packed_shards"]: r for r in results if r and r.metrics["images"]}
    has_other_tower = may_change_tower(recipe) or recipe.objective.teacher
    encoded = [shard for shard in shards if has_other_tower or shard.fingerprint not in features]
    return TrainingImages(
        resolved.image_setup,
        [_corpus(store, shard).path for shard in encoded],
        [result.path for result in features.values()],
        recipe.images.train if recipe.images else "none",
        max(shard.metrics["largest_image"] for shard in shards),
        resolved.resolution,
    )


def _no_features(work: Any) -> FeatureMetrics:
    return {"images": 0}


def _take_room(resolved: ResolvedRecipe, size: int) -> bool:
    if resolved not in _room:
        root = resolved.store.root
        _room[resolved] = _SHARE_OF_FREE_DISK * shutil.disk_usage(root if root.exists() else root.parent).free
    if fits := size <= _room[resolved]:
        _room[resolved] -= size
    return fits


def _corpus(store: Store, shard: Result) -> Result:
    if not (corpus := shard_corpus(store, shard.manifest)):
        raise UserError(
            "The stored images are missing or damaged; put the data back, and run `lm-assets build`."
        )
    return corpus


def _build(node: Node, source: Node, work: Work) -> FeatureMetrics:
    """A pack that an earlier result has is linked. The others are put together from old and new features."""
    resolved, listed, is_shard = node.graph.resolved, work.result(source), source.asset == "packed_shards"
    images = Shard(listed.path).images() if is_shard else set(Packs([listed.path]))
    packs = divide_into_packs(images, feature_bytes(resolved, listed.metrics))
    earlier = [result.path for result in _earlier_results(node, images)]
    known = Packs(earlier)
    missing = ([image for image in group if image not in known] for group in packs.values())
    new, encoded = {pack_name(group): group for group in missing if group}, 0
    if new:
        pictures = (_corpus(node.store, listed) if is_shard else listed).path
        base = work.result(node.inputs["base_weights"]).path
        task = EncodeTask(resolved.image_setup, pictures, new, resolved.run_folder(work.fingerprint))
        encoded = resolved.backend.run(resolved.job(task, work.folder, base), work.log)["encoded"]
    every = Packs([*earlier, work.folder])
    for name in packs.keys() - new.keys():
        if same := next((folder / name for folder in earlier if (folder / name).exists()), None):
            place(same, work.folder / name, link=True)
        else:
            write_pack(work.folder / name, packs[name], every.__getitem__)
    for name in new.keys() - packs.keys():
        (work.folder / name).unlink()
    (work.folder / _INDEX).write_text(json.dumps(packs))
    size = sum((work.folder / name).stat().st_size for name in packs) / 1e9
    return {"images": len(images), "encoded": encoded, "reused": len(images) - encoded, "size_gb": size}


def _earlier_results(node: Node, images: set[str]) -> Iterator[Result]:
    """Sound results of the same tower and settings, newest first, each with an image that none before has."""
    store, wanted, base = node.store, set(images), node.identity["inputs"]["base_weights"]
    for manifest in sorted(store.manifests(NAME), key=lambda manifest: manifest["created"], reverse=True):
        made_by = manifest["version"], manifest["settings"], manifest["inputs"].get("base_weights")
        if not wanted or made_by != (node.kind.version, node.settings, base):
            continue
        if result := store.find(NAME, manifest["fingerprint"]):
            held = {image for group in store.read_json(manifest, _INDEX).values() for image in group}
            if held & wanted:
                wanted -= held
                yield result
