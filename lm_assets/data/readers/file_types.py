"""What a file's name says that it holds."""

from pathlib import PurePath

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_DATA = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".txt": "text",
    ".text": "text",
    ".md": "markdown",
    ".markdown": "markdown",
}
_PAGES = {".pdf": "pdf", ".docx": "docx", ".html": "html", ".htm": "html", ".xhtml": "html"}
# Listed here, since upgrading a library's list would change which of a folder's files are read.
_CODE = """
    .asm .bash .bat .c .cc .cjs .clj .cmake .cpp .cs .css .cu .cuh .cxx .dart .el .erl .ex .exs .f90 .fs .go
    .groovy .h .hh .hpp .hs .java .jl .js .jsx .kt .kts .lean .lisp .lua .m .mjs .ml .nim .php .pl .proto .ps1
    .py .pyi .pyx .r .rb .rs .rst .scala .scm .scss .sh .sol .sql .sv .svelte .swift .tex .tf .ts .tsx .v .vb
    .vhd .vue .zig .zsh
"""
KINDS = _DATA | _PAGES | dict.fromkeys(_CODE.split(), "code")
PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
TEXTS = {"text", "markdown"}
DOCUMENTS = {"pdf", "docx", "html", "code"}
TYPES_READ = f"{', '.join(_DATA | _PAGES)} and source code"


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURES)


def file_kind(path: PurePath | str) -> tuple[str | None, str | None]:
    """The file's type and compression, by its name."""
    path = PurePath(path)
    compression = COMPRESSIONS.get(path.suffix.lower())
    return KINDS.get((PurePath(path.stem) if compression else path).suffix.lower()), compression
