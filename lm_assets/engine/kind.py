"""What one kind of asset is. The graph, the plan, the trace and the Dagster layer all read it from here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lm_assets.data.readers.source_file import SourceFile
from lm_assets.engine.node import Build, FileStage, Kind, Metrics, Node, Nodes
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.recipe.schema import Recipe
from lm_assets.store.result import Result


@dataclass(frozen=True)
class Shown:
    """A value that the UI shows as more than text or a number."""

    form: Literal["json", "url", "path", "md", "table", "png", "curves", "histogram", "ranks", "tokens"]
    value: Any
    """A table's is its header and rows. `reports/figures.py` turns those after `path` into Markdown."""


class CheckResult(NamedTuple):
    check: str
    passed: bool
    reason: str | None = None
    figures: Mapping[str, float] = {}


class AssetKind(Kind[Metrics]):
    """A kind of result that users name. A subclass gives `name`, `description`, `inputs` and `node`."""

    description: str
    partitioned = False
    """It has a result for each source file, which `file_node` describes."""
    trained = False
    """It is the result of a training run."""
    on_request = False
    """A plan leaves it out, unless it is asked for."""
    checks_block = False
    uses: tuple[str, ...] = ()
    """Assets that it waits for where the recipe has them, and that are not in its fingerprint."""
    headline: tuple[str, ...] = ()
    """The metrics and `metadata` entries that the UI shows first."""

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        """The assets that it is built from, or None where the first recipe has no such asset."""
        raise NotImplementedError

    def is_present(self, resolved: ResolvedRecipe) -> bool:
        """For an asset that only some data calls for. It must be quick, and need no network."""
        return True

    def borrows(self, resolved: ResolvedRecipe) -> list[str]:
        """Its further inputs, as `RECIPE/ASSET`, from recipes that this one does not start from."""
        return []

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """The recipe's values that are in its fingerprint."""
        return {}

    def node(self, graph: Nodes) -> Node:
        raise NotImplementedError

    def file_node(self, graph: Nodes, file: SourceFile, hidden: bool) -> Node:
        raise NotImplementedError

    def new_node(
        self,
        graph: Nodes,
        build: Build | FileStage,
        inputs: dict[str, Any] | None = None,
        settings: dict[str, Any] | None = None,
        **others: Any,
    ) -> Node:
        """`inputs` defaults to the assets that it is built from. `settings` adds what had to be resolved."""
        resolved = graph.resolved
        if inputs is None:
            inputs = {asset: graph.node(asset) for asset in self.inputs(resolved.lineage) or ()}
        settings = self.settings(resolved.recipe) | (settings or {})
        return Node(self, graph, settings, inputs, build, **others)

    def remarks(self, node: Node) -> list[str]:
        """What a plan says of building it, after the reasons."""
        return []

    def obstacle(self, graph: Nodes) -> str | None:
        """Why it cannot be built here, or from its stored inputs. A run of every asset skips it."""
        return None

    def checks(self, recipe: Recipe) -> dict[str, str | None]:
        """Each check's name and description."""
        return {}

    def check_results(self, recipe: Recipe, metrics: Metrics) -> Iterator[CheckResult]:
        return iter(())

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        """What the UI shows besides its plain metrics: text, numbers and `Shown` values."""
        return {}

    def summary(self, graph: Nodes, result: Result, built: bool) -> str | None:
        """The lines that end its run."""
        return None if built else f"{graph.node(self.name).label} is up to date."
