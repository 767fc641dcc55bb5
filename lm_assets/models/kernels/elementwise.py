"""The work between the matrix products. On a GPU, each function is compiled into one kernel.

On a CPU, compiling needs a C++ compiler and gains nothing above the noise. It is untried with AMX, where
Trainer and TRL gain up to 40% from it.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.nn.functional import gelu, silu

from lm_assets.errors import first_line
from lm_assets.models import fallbacks


def compiles(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.bfloat16 and not fallbacks.taken("compiling")


def _compiled_on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @cache
    def compiled() -> Callable[..., Any]:
        # Left to choose by timing, the compiler would add in another order from one run to the next.
        return torch.compile(function, dynamic=False, options={"deterministic": True})

    @wraps(function)
    def run(*tensors: torch.Tensor) -> Any:
        if not compiles(tensors[0]):
            return function(*tensors)
        plain = [tensor.detach() for tensor in tensors]
        for tensor in plain:
            if tensor.ndim > 1:  # Its rows are tokens. Widths are fixed, which lets a kernel load wide words.
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.autocast("cuda", enabled=False), torch.no_grad():
            try:
                return compiled()(*plain)
            except torch._dynamo.exc.TorchDynamoException as error:  # As without Triton or a C compiler.
                fallbacks.note("compiling", f"kernels run uncompiled, which is slower ({first_line(error)})")
                return function(*plain)

    return run


@_compiled_on_gpu
def norm(x: torch.Tensor, weight: torch.Tensor, epsilon: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    wide = x.float()
    inverse = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (wide * inverse).to(x.dtype).mul_(weight), inverse


@_compiled_on_gpu
def norm_gradient(
    x: torch.Tensor, weight: torch.Tensor, inverse: torch.Tensor, gradient: torch.Tensor
) -> torch.Tensor:
    unit, grad_unit = x * inverse, (gradient * weight).float()
    along = (grad_unit * unit).mean(-1, keepdim=True)
    return grad_unit.addcmul_(unit, along, value=-1).mul_(inverse).to(x.dtype)


@_compiled_on_gpu
def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Takes (tokens, heads, width). The first half of `sin` has its sign turned already."""
    return x.unflatten(-1, (2, -1)).flip(-2).flatten(-2).mul_(sin).addcmul_(x, cos)


@_compiled_on_gpu
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return silu(gate).mul_(up)


@_compiled_on_gpu
def swiglu_gradient(gate: torch.Tensor, up: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The product again, which is cheaper to compute than to keep, then the gradients at its two inputs."""
    opened = silu(gate)
    grad_up = opened * gradient
    return opened.mul_(up), torch.ops.aten.silu_backward(gradient * up, gate), grad_up


@_compiled_on_gpu
def geglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gelu(gate, approximate="tanh").mul_(up)


@_compiled_on_gpu
def geglu_gradient(gate: torch.Tensor, up: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """As `swiglu_gradient`."""
    opened = gelu(gate, approximate="tanh")
    grad_up = opened * gradient
    return opened.mul_(up), torch.ops.aten.gelu_backward(gradient * up, gate, approximate="tanh"), grad_up


@_compiled_on_gpu
def cross_entropy(
    logits: torch.Tensor, answers: torch.Tensor, share: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Each row's loss, and `share` of its gradient. A row whose answer is -1 counts for nothing."""
    wide, counted = logits.float(), answers >= 0
    right = torch.arange(logits.shape[1], device=logits.device) == answers
    log_sum = wide.logsumexp(1, keepdim=True)
    losses = (log_sum - wide.gather(1, answers.clamp(min=0))) * counted
    return losses, (((wide - log_sum).exp() - right.float()) * (share * counted)).to(logits.dtype)
