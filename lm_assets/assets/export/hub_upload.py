"""hub_upload: one commit to a Hub repository, and a receipt for it. The token stays with the Hub's client."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypedDict

from lm_assets.assets.base.plain_model import plain_model
from lm_assets.assets.export.export import Export
from lm_assets.assets.export.output_files import export_output
from lm_assets.assets.export.serving_adapter import ServingAdapter
from lm_assets.assets.model.card import write_card
from lm_assets.assets.model.warm_start import checkpoints_of
from lm_assets.engine.kind import AssetKind, Shown
from lm_assets.engine.node import Node, Nodes, ResultOf, Work
from lm_assets.errors import UserError, first_line
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Hub, Recipe
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import CARD, ROW_LOSSES, SAMPLES, Result

# What loaders read as part of a model, and what else an upload writes. Any other file is the user's.
_OF_A_MODEL = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin|gguf)(\.index\.json)?"
    r"|((adapter|generation|tokenizer|processor|(video_)?preprocessor)_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|losses)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|output_(format|request)\.json"
    r"|mmproj\.gguf|Modelfile|eva_svd\.bin|checkpoints/step-\d{8}/(state\.json|[^/]+\.pt)"
)


class UploadMetrics(TypedDict):
    url: str
    commit: str
    files: int


class HubUpload(Export[UploadMetrics]):
    name = "hub_upload"
    description = "A commit of the result to the Hugging Face Hub."

    def source(self, lineage: list[Recipe]) -> str | None:
        if not (hub := lineage[0].hub):
            return None
        plain = plain_model(lineage)
        served = ["serving_adapter"] if ServingAdapter().source(lineage) else []
        if hub.asset not in (None, plain, lineage[0].result_asset, "gguf_model", *served):
            raise UserError(f"hub.asset: this recipe has no `{hub.asset}`; use `{plain}`, or remove the key.")
        return hub.asset or plain

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        source = self.source(lineage)
        return [source, *(["evaluation"] if lineage[0].evaluation else [])] if source else None

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        assert recipe.hub
        return settings_of("hub", recipe.hub, Hub.keys())

    def node(self, graph: Nodes) -> Node:
        from huggingface_hub import constants

        hub = graph.resolved.recipe.hub
        assert hub
        scored = graph.node("evaluation") if graph.resolved.recipe.evaluation else None

        def build(work: Work) -> UploadMetrics:
            write_card(graph, work, work.result(scored).metrics["results"] if scored else None)
            source = work.result(self.source_node(graph))
            files = _files(source) | {CARD: work.folder / CARD}
            files |= export_output(graph.resolved, source.path, work.folder)
            with ExitStack() as opened:
                files |= _checkpoints(graph, work, opened) if hub.checkpoints else {}
                message = f"Upload {source.manifest['asset']} {source.fingerprint}"
                commit, removed = _upload(hub, files, message)
            url = f"{constants.ENDPOINT}/{hub.repo}"
            work.log(f"Uploaded {len(files):,} files to {url}")
            if removed:
                work.log(f"Removed what was left of the earlier model: {', '.join(removed)}")
            return {"url": url, "commit": commit, "files": len(files)}

        inputs = {"evaluation": scored} if scored else {}
        return self.export_node(graph, build, inputs, {"endpoint": constants.ENDPOINT})

    def amendment(self, node: Node, fingerprint: str) -> dict[str, Any]:
        """It goes up again if another upload has replaced it since."""
        last = node.store.note(_latest_upload(node))
        if not last or last["fingerprint"] == fingerprint or not node.store.find(self.name, fingerprint):
            return {}
        replaced = last["replaces"] if last["repeats"] == fingerprint else last["fingerprint"]
        return {"repeats": fingerprint, "replaces": replaced}

    def published(self, node: Node, result_of: ResultOf) -> None:
        upload = {key: node.identity["inputs"].get(key) for key in ("repeats", "replaces")}
        node.store.set_note(_latest_upload(node), {"fingerprint": node.fingerprint, **upload}, replace=True)

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        return {"url": Shown("url", result.metrics["url"])}

    def summary(self, graph: Nodes, result: Result, built: bool) -> str | None:
        return AssetKind.summary(self, graph, result, built)


def _latest_upload(node: Node) -> str:
    """The key of the note that says which upload the repository holds."""
    return f"uploads/{hash_value([node.settings['endpoint'], node.settings['hub.repo']])}"


def _files(source: Result) -> dict[str, Path | bytes]:
    files: dict[str, Path | bytes] = {
        name: source.path / name for name in source.manifest["files"] if name not in (SAMPLES, ROW_LOSSES)
    }
    if (name := "adapter_config.json") in files:
        config = json.loads((source.path / name).read_bytes())
        if not config.get("revision"):  # Its base is a folder of the store, which means nothing on the Hub.
            files[name] = json.dumps(config | {"base_model_name_or_path": None}, indent=2).encode()
    return files


def _checkpoints(graph: Nodes, work: Work, opened: ExitStack) -> dict[str, Path | bytes]:
    trained = work.result(graph.node(graph.resolved.recipe.result_asset))
    run = trained.manifest["inputs"].get("weights", trained.fingerprint)
    kept, files = checkpoints_of(graph.resolved.store, run), dict[str, Path | bytes]()
    advice = "remove the key, or train again with another `train.seed`"
    for name in kept.names():
        if not (checkpoint := opened.enter_context(kept.opened(name))):
            raise UserError(f"hub.checkpoints: {name} is damaged; {advice}.")
        files |= {f"checkpoints/{name}/{path.name}": path for path in checkpoint[1].values()}
        files[f"checkpoints/{name}/state.json"] = kept.state_file(name)
    if not files:
        raise UserError(f"hub.checkpoints: this model was trained without keeping a checkpoint; {advice}.")
    return files


def _upload(hub: Hub, files: dict[str, Path | bytes], message: str) -> tuple[str, list[str]]:
    """Gives the commit, and the files that it removed."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

    if not (token := get_token()):
        raise UserError("hub: there is no token to upload with; run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    try:
        api.create_repo(hub.repo, private=hub.private, exist_ok=True)
        repository = api.model_info(hub.repo)
        if bool(repository.private) != hub.private:
            raise UserError(
                f"hub.repo: {hub.repo} exists and is {'public' if hub.private else 'private'}, so nothing "
                f"was uploaded; name another, or set `hub.private: {str(not hub.private).lower()}`."
            )
        present = {file.rfilename for file in repository.siblings or ()}
        stale = sorted(filter(_OF_A_MODEL.fullmatch, present - files.keys()))
        changes: list[Any] = [CommitOperationAdd(name, content) for name, content in files.items()]
        changes += map(CommitOperationDelete, stale)
        return api.create_commit(hub.repo, changes, commit_message=message).oid, stale
    except UserError:
        raise
    except Exception as error:
        cause = first_line(Exception(str(error).replace(token, "[token]")))
        raise UserError(
            f"hub: {hub.repo} could not be uploaded ({cause}); check the name, the network, "
            "and that the token may write to it."
        ) from None
