"""Every recipe key, with its type, default and meaning.

These are plain dataclasses so that a worker can use them without pydantic. The loader validates
them; `limits` and `__pydantic_config__` are inert until it does.
"""

# ruff: noqa: F401

from lm_assets.recipe.schema.adapter import AdaLora, Adapter, Eva
from lm_assets.recipe.schema.columns import Columns
from lm_assets.recipe.schema.data import Data
from lm_assets.recipe.schema.evaluation import Evaluation
from lm_assets.recipe.schema.export import Gguf, Hub, Merged
from lm_assets.recipe.schema.halving import Halving
from lm_assets.recipe.schema.images import Images
from lm_assets.recipe.schema.model import Model
from lm_assets.recipe.schema.objective import Objective, RowForm
from lm_assets.recipe.schema.output import Output
from lm_assets.recipe.schema.recipe import Recipe
from lm_assets.recipe.schema.section import Section, limits
from lm_assets.recipe.schema.source import Source
from lm_assets.recipe.schema.train import Galore, Tracking, Train
