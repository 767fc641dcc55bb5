"""The rows that EVA gives each layer: from its pass here, or from the original's `*_svd.bin`."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from lm_assets.errors import UserError
from lm_assets.models.adapters.adapted import Rows
from lm_assets.models.adapters.target_layers import linear_layers, widths
from lm_assets.models.eva.allocation import COMPONENTS, allocate, read_spectra
from lm_assets.models.eva.preconditioner import Preconditioner
from lm_assets.recipe.schema import Adapter


def from_pass(folder: Path, adapter: Adapter) -> Rows:
    spectra, stored = read_spectra(folder), load_file(folder / COMPONENTS)
    ranks = allocate(spectra, adapter)
    rows: Rows = {}
    for entry in spectra:
        components = stored[entry["layers"][0]]
        values = torch.tensor(entry["singular_values"])[:, None]
        # Directions that the data never took have no size to divide by.
        values = values.clamp(min=max(float(values[0]) * 1e-4, 1e-6))
        if adapter.eva.whiten:
            components = components / values.sqrt()
        elif adapter.eva.scale_by_singular_values:
            components = components * (values / values[0])
        rows |= {layer: components[: ranks[layer]].clone() for layer in entry["layers"] if ranks[layer]}
    return rows


def preconditioned(folder: Path, adapter: Adapter, preconditioners: dict[str, Preconditioner]) -> Rows:
    """The ranks are those of `from_pass`. The rows are the whitened input's, with its mean among them."""
    ranks = allocate(read_spectra(folder), adapter)
    ranked = {name: whiten for name, whiten in preconditioners.items() if ranks[name]}
    return {name: whiten(whiten.directions[: ranks[name]]).cpu() for name, whiten in ranked.items()}


def from_file(path: Path, model: Any, targets: dict[str, Any]) -> Rows:
    try:
        saved = torch.load(path, "cpu", weights_only=True)
        stored = {str(name): matrix.float() for name, matrix in saved.items()}
    except Exception:
        raise UserError(
            f"adapter.eva.file: {path} is not a saved dictionary of tensors; name a *_svd.bin."
        ) from None
    known, modules = linear_layers(model), dict(model.named_modules())
    for name, matrix in stored.items():
        if name not in modules or (name in known and matrix.shape[1:] != widths(known[name])[:1]):
            raise UserError(
                f"adapter.eva.file: its `{name}` does not fit this model; use the model it was made for."
            )
    rows = {name: stored[name] for name in targets if name in stored and len(stored[name])}
    if not rows:
        raise UserError("adapter.eva.file: holds none of the target layers; change `adapter.targets`.")
    return rows
