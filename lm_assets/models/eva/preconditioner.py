"""Whitens a layer's input for the optimizer, from the components that EVA's pass stored.

A few directions hold most of an input's size, and they would set how large a step can be in all the others.
With S the input's second moment and m its mean eigenvalue outside the leading directions, the preconditioner
is P = ((S + m) / 2m)^(-1/2). The rest of the spectrum is taken as flat, so P is the identity there.

A starts as the leading eigenvectors times P. The optimizer sees A's gradient times P, and its update is
multiplied by P again. That makes steps smaller, so both factors get four times the rate, and familiar rates
stay in the right range. P holds 512 bytes for each unit of a distinct input's width.

B is not preconditioned, since that needs a backward pass and helps only some models.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from lm_assets.models.eva.allocation import COMPONENTS, MEANS, read_spectra
from lm_assets.models.eva.moments import with_fixed_signs

_LEADING = 128
# Templated rows span few directions, and leave next to nothing outside them. So m is at least this share of
# the eigenvalue in this place, or no step would be left in the directions that the data does take.
_LEAST_SHARE, _PLACE = 0.01, 16


class Preconditioner(NamedTuple):
    directions: torch.Tensor
    """The second moment's eigenvectors, as rows, the largest first."""
    shrinks: torch.Tensor
    """P's eigenvalue less 1, for each leading direction."""

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` times P."""
        leading = self.directions[: len(self.shrinks)]
        return rows.addmm(rows @ leading.T * self.shrinks, leading)


def read_preconditioners(folder: Path, device: torch.device) -> dict[str, Preconditioner]:
    """Each layer's preconditioner. Layers with the same input share one."""
    components, means = load_file(folder / COMPONENTS), load_file(folder / MEANS)
    by_layer: dict[str, Preconditioner] = {}
    for entry in read_spectra(folder):
        first = entry["layers"][0]
        parts = _from_spectrum(entry, components[first], means[first])
        by_layer |= dict.fromkeys(entry["layers"], Preconditioner(*(part.to(device) for part in parts)))
    return by_layer


def _from_spectrum(entry: dict[str, Any], components: torch.Tensor, mean: torch.Tensor) -> Preconditioner:
    """The components are centred, but a layer's gradient is not, so the mean joins them."""
    deviations = torch.tensor(entry["singular_values"]) / max(entry["tokens"] - 1, 1) ** 0.5
    root = torch.cat([components * deviations[:, None], mean[None]])
    _, sizes, directions = torch.linalg.svd(root, full_matrices=False)
    directions = with_fixed_signs(directions)
    values = sizes.double().square()[: min(_LEADING, len(mean) // 2)]
    if not values.any():
        return Preconditioner(directions, sizes[:0])
    rest = entry["total_variance"] + mean.double().square().sum() - values.sum()
    # The others are rounding. A few tokens with huge activations may set the first two far above the rest.
    taken = values[values >= 1e-4 * values[:3][-1]]
    flat = max(float(rest) / (len(mean) - len(values)), _LEAST_SHARE * float(taken[:_PLACE][-1]))
    return Preconditioner(directions, (((values + flat) / (2 * flat)).rsqrt() - 1).float())
