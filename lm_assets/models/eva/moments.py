"""Principal components from a running sum and Gram matrix."""

from collections.abc import Callable
from copy import copy

import torch
from torch.nn.functional import pad

from lm_assets.errors import UserError
from lm_assets.models.kernels.attention import SHAPE_STEP

_EXACT_WIDTH = 2048
_WATCHED = 16
_NARROWEST_BAND = 192
_HUGE = 4


def with_fixed_signs(rows: torch.Tensor) -> torch.Tensor:
    """A solver may give an eigenvector either sign. This makes each one's largest entry positive."""
    return rows * rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()


class Moments:
    def __init__(self, width: int, device: torch.device) -> None:
        self.rows = self.batches = 0
        self.cosine: float | None = None
        self.total = torch.zeros(width, device=device)
        self.gram = torch.zeros(width, width, device=device)
        self._origin: torch.Tensor | None = None
        self._leading: torch.Tensor | None = None

    def add(self, rows: torch.Tensor) -> None:
        if not len(rows):
            return
        if self._origin is None:
            # Measured from near the mean, the variance is not lost in the rounding of a large mean.
            self._origin = rows.float().median(0).values
        fast_in_bf16, rows = rows.is_cpu and rows.dtype == torch.bfloat16, rows - self._origin
        self.rows += len(rows)
        self.total += rows.sum(0)
        if fast_in_bf16:
            # A few tokens have huge activations, and the rounding of their products would drown the others'.
            sizes = torch.linalg.vector_norm(rows, dim=1)
            huge = sizes > _HUGE * sizes.median()
            self._add_products(rows[huge])
            rest = rows.index_fill_(0, huge.nonzero()[:, 0], 0).bfloat16()
            rows = pad(rest, (0, 0, 0, -len(rows) % SHAPE_STEP))
        self._add_products(rows)

    @property
    def mean(self) -> torch.Tensor:
        return self.total / max(self.rows, 1) + (0 if self._origin is None else self._origin)

    def _add_products(self, rows: torch.Tensor) -> None:
        """The matrix is symmetric, so each band is computed from the diagonal on."""
        for start, end in self._bands() if len(rows) else []:
            if rows.dtype == self.gram.dtype:
                self.gram[start:end, start:].addmm_(rows[:, start:end].T, rows[:, start:])
            else:
                self.gram[start:end, start:] += rows[:, start:end].T @ rows[:, start:]

    def _mirror(self) -> None:
        for start, end in self._bands():
            self.gram[end:, start:end] = self.gram[start:end, end:].T

    def _bands(self) -> list[tuple[int, int]]:
        band = max(len(self.gram) // 8, _NARROWEST_BAND)
        return [(start, start + band) for start in range(0, len(self.gram), band)]

    def pooled(self, all_reduce: Callable[[list[torch.Tensor]], None]) -> "Moments":
        """The moments of all the processes' rows. Each has its own origin, so all are shifted to the mean."""
        self._mirror()
        origin = self.total * 0 if self._origin is None else self._origin
        rows, mean = torch.tensor(self.rows, device=origin.device), self.total + self.rows * origin
        all_reduce([rows, mean])
        together = copy(self)
        together._origin = mean / max(int(rows), 1)
        shift = origin - together._origin
        together.rows, together.total = int(rows), self.total + self.rows * shift
        together.gram = self.gram.addr(self.total, shift).addr_(shift, together.total)
        all_reduce([together.total, together.gram])
        return together

    def update_convergence(self, seen: "Moments") -> float:
        """The lowest cosine between a leading component of `seen` and its value at the last call."""
        seen._mirror()
        previous, self._leading = self._leading, seen._iterate(2 * _WATCHED, 4, self._leading)[1]
        cosines = torch.zeros(1) if previous is None else (previous * self._leading).sum(0)[:_WATCHED].abs()
        self.cosine = float(cosines.min())
        return self.cosine

    def principal(self, count: int) -> tuple[torch.Tensor, torch.Tensor, float]:
        """Singular values, components as rows, and the total variance."""
        if not self.gram.diagonal().isfinite().all():
            raise UserError(
                "EVA met activations that are not finite; check the model, or set `train.precision: fp32`."
            )
        self._mirror()
        rows, width = max(self.rows, 1), len(self.gram)
        if width <= _EXACT_WIDTH:
            values, vectors = torch.linalg.eigh(self.gram - torch.outer(self.total, self.total / rows))
            values, vectors = values.flip(0), vectors.flip(1)
        else:
            values, vectors = self._iterate(2 * count, 12, None)
        count = min(count, width, rows)
        scatter = float(self.gram.trace() - self.total.square().sum() / rows)
        return (
            values[:count].clamp(min=0).sqrt().cpu(),
            with_fixed_signs(vectors[:, :count].T).contiguous().cpu(),
            scatter / max(rows - 1, 1),
        )

    def _iterate(
        self, count: int, rounds: int, start: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Subspace iteration, which needs no second matrix of the full size."""

        def scatter_times(basis: torch.Tensor) -> torch.Tensor:
            return self.gram @ basis - torch.outer(self.total / max(self.rows, 1), self.total @ basis)

        width = len(self.gram)
        basis = start
        if basis is None:
            basis = torch.randn(width, min(count, width), generator=torch.Generator().manual_seed(0))
        for _ in range(rounds):
            basis = torch.linalg.qr(scatter_times(basis.to(self.gram.device))).Q
        values, rotation = torch.linalg.eigh(basis.T @ scatter_times(basis))
        return values.flip(0), basis @ rotation.flip(1)
