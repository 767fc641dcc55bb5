"""Compares rows by a model's last hidden states, at the positions that predict their targets."""

from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from lm_assets.data.dataset.index import Segment
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress

_WIDEST = 8192
"""A model whose head cannot run apart gives logits in place of states, and only this many are kept."""
_NEIGHBOURS = 5


@torch.no_grad()
def target_states(network: Network, segments: list[Segment], log: Log) -> list[torch.Tensor]:
    """For each segment, a matrix on the host with a row for each target."""
    states: dict[int, torch.Tensor] = {}
    progress = Progress(log, "Comparing rows", len(segments))
    for batch in network.micro_batches(segments) if segments else ():
        chosen = batch.at_targets(network.decode(batch)[0][:, :_WIDEST]).to("cpu", torch.bfloat16)
        states |= zip(batch.rows, chosen.split(batch.target_counts), strict=True)
        progress.update(len(states))
    return [states[at] for at in range(len(segments))]


def similarities(query: torch.Tensor, rows: Sequence[torch.Tensor]) -> list[float]:
    """For each row, the mean over the query's states of the highest cosine with any of the row's."""
    centre, spread = _moments(rows)
    asked = normalize((query - centre) / spread)
    return [float((normalize((row - centre) / spread) @ asked.T).amax(0).mean()) for row in rows]


def disagreements(rows: Sequence[torch.Tensor], labels: list[int]) -> list[float]:
    """For each row, which has one state, the share of its nearest neighbours that have another label.

    A rare label is allowed for: it is enough that all its other rows are among them.
    """
    centre, spread = _moments([states := torch.cat(list(rows))])
    unit, known = normalize((states - centre) / spread), torch.tensor(labels)
    nearest = (unit @ unit.T).fill_diagonal_(-2).topk(min(_NEIGHBOURS, len(unit) - 1)).indices
    possible = (known.bincount()[known] - 1).clamp(1, _NEIGHBOURS)
    return (1 - (known[nearest] == known[:, None]).sum(1) / possible).tolist()


def _moments(parts: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each feature's mean and deviation. A few features are so large that they would decide every cosine."""
    count = sum(map(len, parts))
    centre = torch.stack([part.float().sum(0) for part in parts]).sum(0) / count
    variance = torch.stack([(part - centre).square().sum(0) for part in parts]).sum(0) / count
    return centre, variance.sqrt().clamp(min=1e-6)
