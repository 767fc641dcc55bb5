"""Reads a file that `accelerate config` wrote. accelerate's own reader would import torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.recipe.files import read_foreign
from lm_assets.recipe.rules import Fault
from lm_assets.recipe.spelling import did_you_mean

_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP")
_PRECISIONS = {"NO": "fp32", "FP16": "fp16", "BF16": "bf16"}
_STRATEGIES = ("fsdp_reshard_after_forward", "fsdp_sharding_strategy")

_TPU = (), "TPUs are not supported"
_CLUSTER = "for several machines, set `ray` or `slurm` in lm_assets.yaml"
_COMPILING = "the kernels that gain from it are compiled already"
_STRATEGY = ("TRUE", "FULL_SHARD", "1", "NO_SHARD", "3"), "each block is freed again after it has run"

# Each key, with the values that it may have besides being off, and why it may have no other. With None, any
# value will do: it only says how accelerate's launcher or loader reaches the same result.
Keys = dict[str, tuple[tuple[str, ...], str] | None]
_KEYS: Keys = {
    "compute_environment": (("LOCAL_MACHINE",), "SageMaker is not supported"),
    "distributed_type": (_TYPES, f"the types that run here are {', '.join(_TYPES)}"),
    "mixed_precision": (tuple(_PRECISIONS), "the choices are `no`, `bf16` and `fp16`"),
    "use_cpu": (("TRUE",), "it is true or false"),
    "num_machines": (("1",), _CLUSTER),
    "machine_rank": ((), _CLUSTER),
    "debug": ((), "collectives are not checked"),
    "enable_cpu_affinity": ((), "processes are not bound to cores"),
    "fp16": ((), "it is now `mixed_precision`"),
    "fp8_config": ((), "fp8 is not supported"),
    "deepspeed_config": ((), "DeepSpeed is not supported, but FSDP shards as its stage 3 does"),
    "megatron_lm_config": ((), "Megatron-LM is not supported"),
    "mpirun_config": ((), _CLUSTER),
    "ipex_config": ((), "IPEX is not supported"),
    "dynamo_backend": ((), _COMPILING),
    "dynamo_config": ((), _COMPILING),
    **dict.fromkeys(("downcast_bf16", "command_file", "commands", "tpu_env", "tpu_name", "tpu_vm"), _TPU),
    **dict.fromkeys(("tpu_use_cluster", "tpu_use_sudo", "tpu_zone"), _TPU),
    **dict.fromkeys(("main_process_ip", "main_process_port", "main_training_function")),
    **dict.fromkeys(("rdzv_backend", "same_network")),
    # `_faults` checks these against other keys.
    **dict.fromkeys(("num_processes", "gpu_ids", "fsdp_config", "parallelism_config")),
}
_FSDP_KEYS: Keys = {
    "fsdp_version": (("1", "2"), "the versions are 1 and 2"),
    **dict.fromkeys(_STRATEGIES, _STRATEGY),
    "fsdp_activation_checkpointing": (("TRUE",), "it is true or false"),
    "fsdp_activation_checkpointing_offload": ((), "a run moves them by itself, where memory is short"),
    "fsdp_auto_wrap_policy": (("TRANSFORMER_BASED_WRAP",), "each transformer block is sharded by itself"),
    "fsdp_backward_prefetch": (("BACKWARD_PRE",), "the next block is gathered as in BACKWARD_PRE"),
    "fsdp_forward_prefetch": ((), "the forward pass does not gather ahead"),
    "fsdp_offload_params": ((), "weights stay on the device"),
    "fsdp_state_dict_type": (("SHARDED_STATE_DICT", "FULL_STATE_DICT"), "checkpoints have one format"),
    **dict.fromkeys(("fsdp_cpu_ram_efficient_loading", "fsdp_sync_module_states", "fsdp_use_orig_params")),
    **dict.fromkeys(("fsdp_min_num_params", "fsdp_transformer_layer_cls_to_wrap")),
}


@dataclass(frozen=True)
class AccelerateConfig:
    train: dict[str, Any]
    """The values that it gives to a recipe's `train` section."""
    use_cpu: bool


def read_accelerate_config(project: Path, name: str) -> AccelerateConfig:
    """Refuses the file if any setting in it would not take effect, and names them all."""
    values, _ = read_foreign(project / Path(name).expanduser(), name)
    if not isinstance(values, dict) or "distributed_type" not in values:
        raise UserError(f"{name}: has no `distributed_type`; name a file that `accelerate config` wrote.")
    if faults := list(_faults(values)):
        raise UserError("\n".join(f"{name}: {key}: {problem}." for key, problem in faults))
    kind, fsdp = _word(values["distributed_type"]), values.get("fsdp_config") or {}
    train: dict[str, Any] = {}
    if (processes := values.get("num_processes", -1)) != -1:  # accelerate's value for one that is not given.
        train["processes"] = processes
    if values.get("mixed_precision") is not None:
        train["precision"] = _PRECISIONS.get(_word(values["mixed_precision"]), "fp32")
    if kind == "FSDP" and not any(_word(fsdp.get(key)) in ("NO_SHARD", "3") for key in _STRATEGIES):
        train["sharding"] = "fsdp"
    if not _is_off(fsdp.get("fsdp_activation_checkpointing")):
        train["gradient_checkpointing"] = True
    return AccelerateConfig(train, kind == "MULTI_CPU" or not _is_off(values.get("use_cpu")))


def _faults(values: dict[str, Any]) -> Iterator[Fault]:
    yield from _unsupported(values, _KEYS)
    kind, processes = values["distributed_type"], values.get("num_processes", -1)
    if type(processes) is not int or (processes < 1 and processes != -1):
        yield "num_processes", "must be a whole number, 1 or more"
        return
    if _is_off(kind) and processes > 1:
        yield "num_processes", "is above 1, but `distributed_type` is NO; change one of them"
    ids = re.findall(r"\w+", _word(values.get("gpu_ids", "all")))
    if ids not in (["ALL"], ["NONE"], []) and (len(ids) != processes or ids != [*map(str, range(len(ids)))]):
        yield "gpu_ids", "cannot be applied; set it to `all`, and choose GPUs with CUDA_VISIBLE_DEVICES"
    for key, check in (("fsdp_config", _fsdp_faults), ("parallelism_config", _parallelism_faults)):
        if isinstance(section := values.get(key) or {}, dict):
            yield from ((f"{key}.{inner}", problem) for inner, problem in check(section, values))
        else:
            yield key, "must hold keys and values"
    if values.get("fsdp_config") and _word(kind) != "FSDP":
        yield "fsdp_config", "has no effect without `distributed_type: FSDP`; set that, or remove it"


def _fsdp_faults(fsdp: dict[str, Any], _: dict[str, Any]) -> Iterator[Fault]:
    yield from _unsupported(fsdp, _FSDP_KEYS)
    for key in _STRATEGIES:
        if fsdp.get(key) is not None and _is_off(fsdp[key]):  # Here, being off asks for something.
            yield key, f"cannot be off: {_STRATEGY[1]}. Remove it"
    classes = re.findall(r"\w+", str(fsdp.get(key := "fsdp_transformer_layer_cls_to_wrap") or ""))
    if not all(name.endswith(("Layer", "Block")) for name in classes):
        yield key, "names more than the model's blocks, which are found by themselves; remove it"


def _parallelism_faults(sizes: dict[str, Any], values: dict[str, Any]) -> Iterator[Fault]:
    for key, size in sizes.items():
        over_all = key == "parallelism_config_dp_shard_size" and size == values.get("num_processes")
        if str(key).endswith("_size") and size != 1 and not over_all:
            yield key, "cannot be applied: weights are sharded over all the processes, and in no other way"


def _unsupported(values: dict[str, Any], keys: Keys) -> Iterator[Fault]:
    for key, value in values.items():
        if key not in keys:
            yield key, f"unknown key{did_you_mean(str(key), keys) or '; remove it'}"
        elif (rule := keys[key]) and not _is_off(value) and _word(value) not in rule[0]:
            shown = "" if isinstance(value, dict | list) else f"`{value}` "
            yield key, f"{shown}cannot be applied: {rule[1]}. Change it, or remove it"


def _word(value: Any) -> str:
    return str(value).strip().upper()


def _is_off(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_off, value.values()))
    return not value or _word(value) in ("NO", "FALSE")
