"""The back end that a project's `lm_assets.yaml` names."""

from lm_assets.backends.backend import Backend
from lm_assets.backends.local import LocalBackend
from lm_assets.backends.ray.ray_backend import RayBackend
from lm_assets.backends.slurm.slurm_backend import SlurmBackend
from lm_assets.errors import UserError
from lm_assets.models.hardware.precision import gpus_hidden, may_have_gpu
from lm_assets.recipe.accelerate_config import read_accelerate_config
from lm_assets.recipe.loader import load_settings
from lm_assets.recipe.settings import FILE, Settings
from lm_assets.store.store import Store


def open_backend(store: Store) -> Backend:
    settings = load_settings(store.project)
    if settings.ray and settings.slurm:
        raise UserError(f"{FILE}: `ray` and `slurm` are two places to run jobs; keep one.")
    if settings.accelerate and read_accelerate_config(store.project, settings.accelerate).use_cpu:
        _refuse_gpus(settings)
    if settings.slurm:
        return SlurmBackend(store, settings.slurm)
    return RayBackend(store, settings.ray) if settings.ray else LocalBackend(store)


def _refuse_gpus(settings: Settings) -> None:
    cluster = settings.slurm or settings.ray
    if cluster.device == "gpu" if cluster else may_have_gpu() and not gpus_hidden():
        remedy = f"the cluster's `device: cpu` in {FILE}" if cluster else "CUDA_VISIBLE_DEVICES to nothing"
        raise UserError(
            f"{settings.accelerate}: use_cpu: the file asks for the CPU, but jobs would run on a GPU. "
            f"Run `accelerate config` again, or set {remedy}."
        )
