"""Has the model in training play a step's rows. Each process takes a share, and all get every trajectory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lm_assets.agents.players import Player
from lm_assets.agents.scoring import Scorer
from lm_assets.agents.trajectory import Attempt, Trajectory
from lm_assets.data.dataset.index import Examples
from lm_assets.models.distributed.process_group import ProcessGroup

VALIDATION = 0
"""The step whose seed held-out prompts are sampled with. Training counts from 1."""
PROMPTS_AT_ONCE = 64
"""How many held-out prompts each process samples at a time."""


@dataclass(frozen=True)
class Collector:
    player: Player
    scorer: Scorer
    group: ProcessGroup
    seed: int

    def collect(self, step: int, examples: Examples, indices: Sequence[int], count: int) -> list[Trajectory]:
        """`count` rollouts of each row in turn. Each is scored in the process that made it."""
        attempts, asked, group = [], Counter[int](), self.group
        for index in indices:
            row, task_seed = examples.prompt(index), (step, index, asked[index], self.seed)
            for _ in range(count):
                asked[index] += 1  # A small file may give a step the same row twice.
                attempts.append(Attempt(row, task_seed, (step, index, asked[index], self.seed)))
        first, last = (len(attempts) * (group.process_rank + end) // group.world_size for end in (0, 1))
        self.player.sampler.load_weights()
        self.scorer.score(trajectories := self.player.play(attempts[first:last]))
        if group.world_size == 1:
            return trajectories
        shares = group.all_gather([trajectory.to_json() for trajectory in trajectories])
        gathered = (values for share in shares for values in share)
        return [Trajectory.from_json(at.row, values) for at, values in zip(attempts, gathered, strict=True)]
