# The command line and the UI both read this file when DAGSTER_HOME is unset, so they share one history.
storage:
  custom: # SQLite, safe for first runs that start together
    module: lm_assets.defs.history
    class: History
    config:
      base_dir: .dagster
local_artifact_storage:
  module: dagster._core.storage.root
  class: LocalArtifactStorage
  config:
    base_dir: .dagster
compute_logs:
  module: dagster._core.storage.local_compute_log_manager
  class: LocalComputeLogManager
  config:
    base_dir: .dagster/logs

# One SVD pass or training run at a time. Pools bind command-line runs only at this granularity.
concurrency:
  pools:
    granularity: op
    default_limit: 1

telemetry:
  enabled: false
nux:
  enabled: false
