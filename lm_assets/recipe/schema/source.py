"""Where records come from."""

from dataclasses import dataclass, field
from typing import Literal

from lm_assets.recipe.schema.answers import Answers
from lm_assets.recipe.schema.columns import Columns
from lm_assets.recipe.schema.named_model import NamedModel
from lm_assets.recipe.schema.section import Section, limits


@dataclass(frozen=True)
class Source(Section):
    """A file, folder, glob or dataset. A bare path is short for `{path: ...}`."""

    path: str = ""
    """A file, folder or glob, or `hf://datasets/OWNER/NAME@COMMIT/GLOB`."""
    columns: Columns | None = None
    """Needed only where the fields are not recognised."""
    format: str | None = None
    """A built-in record format, or your own as `file.py:function`. Defaults to `data.format`."""
    weight: float = limits(1.0, gt=0, le=1000)
    """Below 1 trains on that share of the records; above 1 repeats them."""
    records: Literal["file", "paragraph", "line"] | None = None
    """What one record of a text file is. The default is `file`; for `.txt` it is `paragraph`, or
    `line` in a `dataset`."""
    encoding: str | None = None
    """The encoding of a file that is not Unicode, such as `cp1252`."""
    sheet: str | None = None
    """The worksheet to read, where a workbook has several."""
    dataset: str | None = None
    """In place of `path`: a Hub dataset as OWNER/NAME, or a folder laid out as one."""
    config: str | None = None
    """The dataset's config. Defaults to the one that its card marks as the default."""
    split: str | None = None
    """The dataset's split, or several joined by `+`. In `data.sources`, it defaults to `train`."""
    revision: str | None = None
    """A branch, tag or commit of a Hub dataset. Each is pinned to a commit when it is first used."""
    documents: bool | None = None
    """Whether a folder's or glob's PDF, DOCX, HTML and code files are read. By default they are, unless it
    holds data other than `.txt` and `.md` files."""
    answered_by: NamedModel | None = field(default=None, repr=False, hash=False)
    """A teacher that answers the rows: a Hub id, a folder, `{recipe: NAME}` or `{url: ..., name: ...}`."""
    answers: Answers = Answers()

    def __post_init__(self) -> None:
        if self.dataset and not self.path:  # Messages and labels call a source by its `path`.
            object.__setattr__(self, "path", self.dataset)
