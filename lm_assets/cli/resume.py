"""`lm-assets resume`."""

from lm_assets.cli.building import build_here, print_output, project_variables
from lm_assets.registry.opening import open_project
from lm_assets.registry.recorded import resuming_node


def run(fingerprint: str, settings: list[str], json: bool) -> None:
    with project_variables():
        build_here(node := resuming_node(open_project(), fingerprint, settings))
        if json:
            print_output(node.store, node.recipe, node.asset)
