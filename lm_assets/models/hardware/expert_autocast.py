"""Makes a mixture's experts follow autocast. Their grouped products otherwise run in the weights' format."""

from typing import Any

import torch


def autocast_experts(model: Any, dtype: torch.dtype) -> None:
    """Each module of stacked experts gets a copy of its fp32 weights in `dtype` while it runs."""
    originals: dict[Any, dict[str, Any]] = {}

    def cast(experts: Any, _: Any) -> None:
        originals[experts] = weights = dict(experts._parameters)
        experts._parameters.update({name: w.to(dtype) for name, w in weights.items() if w is not None})

    def restore(experts: Any, *_: Any) -> None:
        experts._parameters.update(originals.pop(experts, {}))

    for module in model.modules():
        if hasattr(module, "has_gate"):  # transformers gives this to the modules that its kernels run.
            module.register_forward_pre_hook(cast)
            module.register_forward_hook(restore, always_call=True)
