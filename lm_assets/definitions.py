"""The Dagster entry point. The working directory is the project folder."""

from pathlib import Path

from lm_assets.defs.project import project_definitions

defs = project_definitions(Path.cwd())
