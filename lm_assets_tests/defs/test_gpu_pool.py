"""The thread that watches the GPU pool."""

import threading

import dagster as dg

from lm_assets.defs.gpu_pool import watch_pool


def test_the_watch_has_ended_when_its_history_is_closed(tmp_path):
    @dg.job
    def job():
        pass

    def watching():
        return any(thread.name.endswith(run.run_id) for thread in threading.enumerate())

    with dg.DagsterInstance.local_temp(str(tmp_path)) as instance:
        run = instance.create_run_for_job(job, status=dg.DagsterRunStatus.STARTED)
        watch_pool(instance, run.run_id, in_process=False)
        assert watching()
    assert not watching()
