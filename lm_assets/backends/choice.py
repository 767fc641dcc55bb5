"""The back end that a project's `lm_assets.yaml` names."""

from lm_assets.backends.backend import Backend
from lm_assets.backends.local import LocalBackend
from lm_assets.backends.ray.ray_backend import RayBackend
from lm_assets.backends.slurm.slurm_backend import SlurmBackend
from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_settings
from lm_assets.recipe.settings import FILE
from lm_assets.store.store import Store


def open_backend(store: Store) -> Backend:
    settings = load_settings(store.project)
    if settings.ray and settings.slurm:
        raise UserError(f"{FILE}: `ray` and `slurm` are two places to run jobs; keep one.")
    if settings.slurm:
        return SlurmBackend(store, settings.slurm)
    return RayBackend(store, settings.ray) if settings.ray else LocalBackend(store)
