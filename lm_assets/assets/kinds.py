"""Every kind of asset, each after those that it is built from."""

from typing import Any

from lm_assets.assets.base import base_weights
from lm_assets.assets.data import image_features, packed_shards, raw_corpus, teacher_answers, training_set
from lm_assets.assets.evaluation import evaluation
from lm_assets.assets.export import gguf_model, hub_upload, merged_model, serving_adapter
from lm_assets.assets.model import reference_scores, svd_checkpoint, trained
from lm_assets.assets.project_graph import ProjectGraph
from lm_assets.assets.sweep import sweep
from lm_assets.assets.sweep.winners import plain_name
from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.store.store import Store

KINDS: list[AssetKind[Any]] = [
    base_weights.BaseWeights(),
    raw_corpus.RawCorpus(),
    teacher_answers.TeacherAnswers(),
    packed_shards.PackedShards(),
    training_set.TrainingSet(),
    image_features.ImageFeatures(),
    svd_checkpoint.SvdCheckpoint(),
    reference_scores.ReferenceScores(),
    trained.LoraAdapter(),
    trained.TrainedModel(),
    evaluation.Evaluation(),
    merged_model.MergedModel(),
    serving_adapter.ServingAdapter(),
    gguf_model.GgufModel(),
    hub_upload.HubUpload(),
    sweep.Sweep(),
]


def open_graph(store: Store, recipe: str) -> Graph:
    return ProjectGraph(ResolvedRecipe(store, plain_name(store, recipe)), KINDS)


def kind_of(asset: str) -> AssetKind[Any]:
    return next(kind for kind in KINDS if kind.name == asset)


def trained_assets() -> list[str]:
    return [kind.name for kind in KINDS if kind.trained]
