"""The back end that a project's `lm_assets.yaml` names."""

from lm_assets.backends.backend import Backend
from lm_assets.backends.local import LocalBackend
from lm_assets.backends.ray.ray_backend import RayBackend
from lm_assets.recipe.loader import load_settings
from lm_assets.store.store import Store


def open_backend(store: Store) -> Backend:
    cluster = load_settings(store.project).ray
    return RayBackend(store, cluster) if cluster else LocalBackend(store)
