"""Spreads a model's blocks, embedding and head over the processes. Adapters are not sharded.

A block is whole only while it runs, through FSDP2. `vocabulary_shards.py` gathers the embedding and the head.
Adapters and the final norm are always whole, and their gradients are summed after the backward pass.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lm_assets.errors import UserError
from lm_assets.models.families.structure import language_modules

_FILE_BYTES = 1 << 30

Place = tuple[torch.nn.Module, str]


def shard(
    model: Any,
    dtype: torch.dtype,
    device: torch.device,
    compute: torch.dtype | None = None,
    towers: bool = True,
) -> None:
    """Shards a model that is mapped from its files, with only one unsharded block in memory at a time.

    The shards are kept in `dtype`, and so are their gradients. A block is gathered and run in `compute`.
    Without `towers`, those stay whole, so that each process can encode its own number of images.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, share_comm_ctx
    from torch.distributed.tensor import DTensor, Shard

    block_types = model._no_split_modules or ()
    modules = model.modules() if towers else language_modules(model).values()
    blocks = [module for module in modules if type(module).__name__ in block_types]
    if not blocks or model.config.model_type == "shared_llama":
        raise UserError(f"train.sharding: a `{model.config.model_type}` cannot be sharded; remove the key.")
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    # FSDP2 would cast a block's inputs by copying them all, including the notes that attention writes there.
    policy = MixedPrecisionPolicy(compute or dtype, dtype, cast_forward_inputs=False)
    for block in blocks:
        _convert(block, dtype, device)
        if compute not in (None, dtype):
            block.register_forward_pre_hook(partial(_cast_hidden_states, compute), with_kwargs=True)
        sharded = fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        # The loss is already divided by the whole step's count of targets.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if hasattr(sharded, "set_reduce_scatter_unused_params"):  # A GPU node may have an older torch.
            sharded.set_reduce_scatter_unused_params(True)  # An expert may get tokens in one process only.
    # Each block would otherwise hold its whole gradient in a buffer until the backward pass ends.
    share_comm_ctx(blocks)
    for weight, places in vocabulary_weights(model).items():
        rows = rows_of(weight.detach(), mesh.get_rank(), mesh.size()).to(device, dtype, copy=True)
        spread = DTensor.from_local(rows, mesh, [Shard(0)], shape=weight.shape, stride=weight.stride())
        put(torch.nn.Parameter(spread, weight.requires_grad), places)
    _convert(model, dtype, device)
    model.config.dtype = dtype


def _cast_hidden_states(dtype: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (args[0].to(dtype), *args[1:]), kwargs
    return args, {key: value.to(dtype) if key == "hidden_states" else value for key, value in kwargs.items()}


def vocabulary_weights(model: Any) -> dict[Any, list[Place]]:
    """The embedding's and the head's weights, each with the places that hold it. Tied, they are one."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    places: dict[Any, list[Place]] = {layer.weight: [] for layer in layers}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            places.get(parameter, []).append((module, name))
    return places


def put(parameter: torch.Tensor, places: list[Place]) -> None:
    for module, name in places:
        setattr(module, name, parameter)


def _convert(module: Any, dtype: torch.dtype, device: torch.device) -> None:
    for parameter in module.parameters():
        if not is_sharded(parameter):
            parameter.data = parameter.data.to(device, dtype, copy=True)
    for buffer in module.buffers():  # These keep their type: rotary frequencies need fp32.
        buffer.data = buffer.data.to(device)


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> torch.Tensor:
    """This process's rows of a sharded tensor, in the same memory. Any other tensor is returned as it is."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def rows_of(tensor: torch.Tensor, process_rank: int, world_size: int) -> torch.Tensor:
    """The rows that FSDP2 gives a process."""
    rows = row_range(len(tensor), process_rank, world_size)
    return tensor[rows.start : rows.stop]


def row_range(count: int, process_rank: int, world_size: int) -> range:
    each = -(-count // world_size)
    return range(count)[process_rank * each : (process_rank + 1) * each]


@torch.no_grad()
def save_gathered(model: Any, folder: Path | None) -> None:
    """Gathers and saves a model, a file at a time. All processes call, and the one with a folder writes."""
    seen: set[int] = set()
    files: list[dict[str, Any]] = [{}]
    sizes = [0]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:  # A tied head is saved once, as the embedding.
            seen.add(id(tensor))
            if sizes[-1] > _FILE_BYTES:
                files.append({})
                sizes.append(0)
            files[-1][name] = tensor
            sizes[-1] += tensor.numel() * tensor.element_size()
    places = {}
    for number, tensors in enumerate(files, 1):
        file, gathered = f"model-{number:05d}-of-{len(files):05d}.safetensors", {}
        for name, tensor in tensors.items():
            full, places[name] = tensor.full_tensor() if is_sharded(tensor) else tensor, file
            if folder:
                gathered[name] = full.detach().cpu().contiguous()
        if folder:
            save_file(gathered, folder / file, metadata={"format": "pt"})
    if folder:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
