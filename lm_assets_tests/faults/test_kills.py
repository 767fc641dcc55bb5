"""A few of the kills that `make faults` makes."""

import sys

import pytest

from lm_assets_tests.faults.commands import Commands
from lm_assets_tests.faults.moments import Aim
from lm_assets_tests.faults.trial import Trial
from lm_assets_tests.faults.workloads import workloads

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="it forks commands and workers")
def test_kills_in_tokenizing_in_a_step_and_in_a_save_change_no_bit(tmp_path_factory, llama):
    scratch = tmp_path_factory.mktemp("kills")  # A socket's path must be short.
    with workloads(scratch) as known, Commands(scratch) as commands:
        trial = Trial(commands, known["supervised"], llama)
        places = trial.timeline.places
        aims = [
            Aim(places["packed_shards"][-2], 0, alone=False),
            Aim(places["steps"][4], 0, alone=True),
            Aim(places["save"][-20], 0, alone=False),
        ]
        assert trial.build(aims, cold=False) == ["packed_shards", "steps", "save"]
