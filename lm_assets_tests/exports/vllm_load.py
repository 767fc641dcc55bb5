"""Run by vLLM's own Python: loads each adapter as its worker does, and writes the update of each layer."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from vllm.config.lora import LoRAConfig
from vllm.lora import lora_model
from vllm.lora.peft_helper import PEFTHelper
from vllm.model_executor.models.registry import ModelRegistry

lora_model.PIN_MEMORY = False  # That needs a GPU's driver.
for base, adapter, rank, output in json.loads(sys.argv[1]):
    (architecture,) = json.loads(Path(base, "config.json").read_text())["architectures"]
    mapper = getattr(ModelRegistry.models[architecture].load_model_cls(), "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    # Each of the base's layers, by the name that vLLM gives it.
    stored = load_file(Path(base, "model.safetensors"))
    layers = {(mapper._map_name(key) if mapper else key).removesuffix(".weight"): key for key in stored}
    helper = PEFTHelper.from_local_dir(adapter, None)
    helper.validate_legal(LoRAConfig(max_lora_rank=rank))
    expected = {name.rpartition(".")[2] for name in layers}
    loaded = lora_model.LoRAModel.from_local_checkpoint(
        adapter, expected, helper, lora_model_id=1, device="cpu", dtype=torch.float32, weights_mapper=mapper
    )
    save_file(
        {layers[name]: own.scaling * own.lora_b @ own.lora_a for name, own in loaded.loras.items()}, output
    )
