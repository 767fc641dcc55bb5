"""Encodes images with the frozen tower. A job that is stopped keeps the packs that it has finished."""

import shutil
from contextlib import suppress
from itertools import count

import torch

from lm_assets.data.images.decoding import decode_image
from lm_assets.data.images.packs import Packs, write_pack
from lm_assets.data.images.processor import ImageProcessor
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.families.configs import quantization
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import load_model, read_config
from lm_assets.models.vision.tower import Tower
from lm_assets.progress import Log, Progress
from lm_assets.worker.job import EncodeTask, Job


@torch.no_grad()
def run(job: Job[EncodeTask], group: ProcessGroup, log: Log) -> dict[str, int]:
    task, tower = job.task, _load_tower(job, group)
    pictures, finished = Packs([task.pictures]), task.run.path / "packs"
    finished.mkdir(parents=True, exist_ok=True)
    waiting = {name: images for name, images in task.packs.items() if not (finished / name).exists()}
    progress, done = Progress(log, "Encoding images", total := sum(map(len, waiting.values()))), count(1)

    def features(image: str) -> bytes:
        with group.autocast(job.train.precision):
            encoded = tower.encode(decode_image(pictures[image]))
        progress.update(next(done))
        return encoded.to_bytes()

    for name, images in waiting.items():
        write_pack(finished / name, images, features)
    for name in task.packs:
        shutil.move(finished / name, job.output / name)
    shutil.rmtree(finished)
    with suppress(OSError):  # Under Slurm, it also holds the job's own files.
        task.run.path.rmdir()
    return {"encoded": total}


def _load_tower(job: Job[EncodeTask], group: ProcessGroup) -> Tower:
    """Its weights are as training holds them. The language model stays on the CPU, unless it is quantized."""
    dtype, model = torch_dtype(job.train.precision if job.adapter else "fp32"), job.model
    quantized = model.quantize != "none" or quantization(read_config(job.base))
    device = group.device if quantized else torch.device("cpu")
    loaded = load_model(
        job.base, dtype, device, model.quantize, model.trust_remote_code, True, model.quantize_experts
    )
    processor = ImageProcessor(job.task.setup, job.load_tokenizer())
    tower = Tower(loaded.requires_grad_(False), processor, torch_dtype(job.train.precision))
    for module in () if quantized else tower.modules():
        module.to(group.device)
    return tower
