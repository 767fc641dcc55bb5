"""A teacher's stage under Dagster."""

import dagster as dg
import pytest

from lm_assets.defs import sensor
from lm_assets_tests.defs.test_sensor import Daemon
from lm_assets_tests.teacher.taught import FILE, questions, teach

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_sensor_asks_no_teacher_and_a_run_of_the_training_set_does(project, server, monkeypatch):
    monkeypatch.setattr(sensor, "QUIET_SECONDS", -1)
    teach(project, server.model, questions(3))
    with dg.instance_for_test() as instance:
        daemon = Daemon(project, instance)
        assert daemon.settle() == []
        assert not server.asked()
        job = daemon.definitions.get_repository_def().get_job("__ASSET_JOB")
        job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey("training_set")])
        assert server.asked() == questions(3)
        assert instance.get_materialized_partitions(dg.AssetKey("teacher_answers")) == {FILE}
        teach(project, server.model, questions(4), retrain=True)
        assert Daemon(project, instance).settle() == []
        assert not server.asked()
