"""`lm-assets serve`."""

from lm_assets.cli.terminal import quieten_libraries, say
from lm_assets.registry.opening import open_project
from lm_assets.registry.thresholds import model_to_serve
from lm_assets.serving.access import api_key, listen


def run(refs: list[str], host: str, port: int, parallel: int, queue: int) -> None:
    key, store = api_key(), open_project()
    # It listens before the model loads, so that a taken port is told at once and an early client waits.
    with listen(host, port, key) as listener:
        for ref in (refs := list(dict.fromkeys(refs))):
            model_to_serve(store, ref, say)
        quieten_libraries()
        from lm_assets.serving.following import Following
        from lm_assets.serving.server import Server
        from lm_assets.serving.shared_bases import SharedBases

        shared = SharedBases() if len(refs) > 1 else None
        served = [Following(store, ref, parallel, say, shared) for ref in refs]
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        for following in served:
            model = following.model.fingerprint[:12]
            say(f"Serving `{following.ref}`, the model {model}, at http://{address}/v1")
        Server(served, key, queue).run([listener])
