"""hub_upload: one commit to a Hub repository, and a receipt for it. The token stays with the Hub's client."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_assets.errors import UserError, first_line
from lm_assets.recipe.schema import Hub
from lm_assets.stages.card import CARD, write_card
from lm_assets.stages.evaluation import guarded
from lm_assets.stages.node import Node, Work, settings_of
from lm_assets.stages.trained import checkpoints_of

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph") -> Node:
    from huggingface_hub import constants

    hub, needs = graph.recipe.hub, [graph.node(asset) for asset in graph.layout["hub_upload"]]
    assert hub
    scored = next((need for need in needs if need.asset == "evaluation"), None)

    def build(work: Work) -> dict[str, Any]:
        write_card(graph, work, work.result(scored).metrics["results"] if scored else None)
        source = work.result(needs[0])
        files: dict[str, Path | bytes] = {name: source.path / name for name in source.manifest["files"]}
        files[CARD] = work.folder / CARD
        with ExitStack() as opened:
            if hub.checkpoints:
                kept = checkpoints_of(graph.store, graph.node(graph.recipe.result_asset).fingerprint)
                found = {name: opened.enter_context(kept.opened(name)) for name in kept.names()}
                if not found or not all(found.values()):
                    raise UserError(
                        "hub.checkpoints: this model was trained without keeping a checkpoint, or one is "
                        "damaged; remove the key, or train again with another `train.seed`."
                    )
                for name, whole in found.items():
                    assert whole
                    files |= {f"checkpoints/{name}/{path.name}": path for path in whole[1].values()}
                    files[f"checkpoints/{name}/state.json"] = kept.state_file(name)
            commit = _upload(hub, files, f"Upload {source.manifest['asset']} {source.fingerprint}")
        url = f"{constants.ENDPOINT}/{hub.repo}"
        work.log(f"Uploaded {len(files):,} files to {url}")
        return {"url": url, "commit": commit, "files": len(files)}

    settings = settings_of("hub", hub, Hub.keys()) | {"endpoint": constants.ENDPOINT}
    inputs = {need.asset: need.fingerprint for need in needs}
    return guarded(graph, Node(graph.name, "hub_upload", 1, settings, inputs, build, needs))


def _upload(hub: Hub, files: dict[str, Path | bytes], message: str) -> str:
    from huggingface_hub import CommitOperationAdd, HfApi, get_token

    if not (token := get_token()):
        raise UserError("hub: there is no token to upload with; run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    try:
        api.create_repo(hub.repo, private=hub.private, exist_ok=True)
        if bool(api.repo_info(hub.repo).private) != hub.private:
            raise UserError(
                f"hub.repo: {hub.repo} exists and is {'public' if hub.private else 'private'}, so nothing "
                f"was uploaded; name another, or set `hub.private: {str(not hub.private).lower()}`."
            )
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        return api.create_commit(hub.repo, additions, commit_message=message).oid
    except UserError:
        raise
    except Exception as error:
        cause = first_line(Exception(str(error).replace(token, "[token]")))
        raise UserError(
            f"hub: {hub.repo} could not be uploaded ({cause}); check the name, the network, "
            "and that the token may write to it."
        ) from None
