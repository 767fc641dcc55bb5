"""Runs that start together share one history. Each process here opens it as a `dagster` command does."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import dagster as dg
import pytest
from dagster._core.storage.event_log.schema import SqlEventLogStorageMetadata

from lm_assets.defs.partitions import add_partitions

RUNS = 3
FILES = [f"data/{number}.jsonl" for number in range(20)]


def start_together(barrier):
    barrier.wait(300)
    with dg.DagsterInstance.from_config(".") as instance:
        for file in FILES:
            barrier.wait(30)
            add_partitions(instance, "files", [file])
        instance.report_runless_asset_event(dg.AssetMaterialization("shared"))


@pytest.mark.slow
def test_runs_that_start_together_make_one_history(project, monkeypatch):
    monkeypatch.chdir(project.path)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(RUNS, context) as pool:
        list(pool.map(start_together, [manager.Barrier(RUNS)] * RUNS))
    with dg.DagsterInstance.from_config(".") as instance:
        assert instance.get_dynamic_partitions("files") == FILES
        assert len(instance.fetch_materializations(dg.AssetKey("shared"), limit=10).records) == RUNS


def test_a_run_stopped_while_it_makes_the_history_leaves_no_half_of_one(project, monkeypatch):
    def stop_after_one_table(engine):
        SqlEventLogStorageMetadata.tables["event_logs"].create(engine)
        raise KeyboardInterrupt

    monkeypatch.chdir(project.path)
    with monkeypatch.context() as patched:
        patched.setattr(SqlEventLogStorageMetadata, "create_all", stop_after_one_table)
        with pytest.raises(KeyboardInterrupt):
            dg.DagsterInstance.from_config(".")
    with dg.DagsterInstance.from_config(".") as instance:
        assert instance.event_log_storage.supports_global_concurrency_limits
        instance.report_runless_asset_event(dg.AssetMaterialization("shared"))
        assert instance.get_asset_keys() == [dg.AssetKey("shared")]
        assert instance.event_log_storage.has_secondary_index("asset_key_table")
