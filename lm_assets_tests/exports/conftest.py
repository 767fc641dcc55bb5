import io
import logging
import subprocess
import sys
import traceback
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location

import pytest

from lm_assets.models.export import llama_cpp
from lm_assets_tests.exports.servers import ollama_server
from lm_assets_tests.project import program


@cache
def _converter():
    spec = spec_from_file_location("convert_hf_to_gguf", llama_cpp.find(llama_cpp.CONVERTER))
    spec.loader.exec_module(module := module_from_spec(spec))
    module.logger.propagate = False
    return module


@pytest.fixture
def converter_here(monkeypatch):
    """llama.cpp's converter runs in this process, since each start of its own takes seconds."""
    program(llama_cpp.QUANTISER)

    def convert(*arguments):
        said, status = io.StringIO(), 0
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["convert", *map(str, arguments)])
            patch.setattr(logging, "basicConfig", lambda **_: None)
            patch.setattr(_converter().logger, "handlers", [logging.StreamHandler(said)])
            try:
                _converter().main()
            except SystemExit as ended:
                status = ended.code
            except Exception:
                status = said.write(traceback.format_exc())
        return subprocess.CompletedProcess(arguments, status, "", said.getvalue())

    monkeypatch.setattr(llama_cpp, "_convert", convert)


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as served:
        yield served
