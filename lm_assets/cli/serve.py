"""`lm-assets serve`."""

from pathlib import Path

from lm_assets.cli.quiet import quieten_libraries
from lm_assets.progress import printable
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model
from lm_assets.serving.access import api_key, listen


def run(ref: str, host: str, port: int, parallel: int, queue: int) -> None:
    key, store = api_key(), open_project(Path.cwd())
    # It listens before the model loads, so that a taken port is told at once and an early client waits.
    with listen(host, port, key) as listener:
        find_model(store, ref)
        quieten_libraries()
        from lm_assets.serving.following import Following
        from lm_assets.serving.server import Server

        following = Following(store, ref, parallel, _say)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        _say(f"Serving `{ref}`, the model {following.loaded.model.fingerprint[:12]}, at http://{address}/v1")
        Server(following, key, queue).run([listener])


def _say(line: str) -> None:
    print(printable(line), flush=True)
