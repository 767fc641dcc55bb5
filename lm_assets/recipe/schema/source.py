"""Where records come from."""

from dataclasses import dataclass
from typing import Literal

from lm_assets.recipe.schema.columns import Columns
from lm_assets.recipe.schema.section import Section, limits


@dataclass(frozen=True)
class Source(Section):
    """Some files of records. A bare path is short for `{path: ...}`."""

    path: str
    """A file, folder or glob, or `hf://datasets/OWNER/NAME@COMMIT/GLOB`."""
    columns: Columns | None = None
    """Needed only where the fields are not recognised."""
    format: str | None = None
    """A built-in record format, or your own as `file.py:function`. Defaults to `data.format`."""
    weight: float = limits(1.0, gt=0, le=1000)
    """Below 1 trains on that share of the records; above 1 repeats them."""
    records: Literal["file", "paragraph", "line"] | None = None
    """What one record of a text file is. Defaults to `paragraph`, and for Markdown to `file`."""
    encoding: str | None = None
    """The encoding of a file that is not Unicode, such as `cp1252`."""
    sheet: str | None = None
    """The worksheet to read, where a workbook has several."""
