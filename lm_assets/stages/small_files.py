"""Builds a small file whole in another process, so that its rows never cross between processes."""

from pathlib import Path
from typing import Any

from lm_assets.data.parallel import processes
from lm_assets.stages.node import Build, Node, Work
from lm_assets.store.result import Result


def in_another_process(node: Node, work: Work) -> dict[str, Any]:
    build = node.portable() if node.portable else node.build
    inputs = [Result(result.path, result.manifest) for result in work.inputs]
    metrics, lines = processes().submit(_build, build, work.folder, work.fingerprint, inputs).result()
    for line in lines:
        work.log(line)
    return metrics


def _build(
    build: Build, folder: Path, fingerprint: str, inputs: list[Result]
) -> tuple[dict[str, Any], list[str]]:
    lines: list[str] = []
    work = Work(folder, fingerprint, dict[Node, Result]().__getitem__, lines.append, False, inputs)
    return build(work), lines
