import json
import shutil
import site
import subprocess
import sys
import venv

import pytest

from lm_assets_tests.project import BIN, ROOT, program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy_runs_the_main_job(project, tmp_path, source):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "lm_assets", copy / "lm_assets", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "lm_assets.pth", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, copy], check=True
        )
        (package,) = tmp_path.glob("*.whl")
    else:
        for command in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@example.org commit -qm test",
        ):
            subprocess.run([program("git"), *command.split()], cwd=copy, check=True)
        package = f"git+{copy.as_uri()}"

    # A new environment that borrows this one's dependencies, but neither its lm_assets nor its .pth files.
    venv.create(tmp_path / "env", with_pip=False, symlinks=True)
    scripts = tmp_path / "env/bin"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", scripts / "python", "install", "-q", "--no-deps", package],
        check=True,
    )
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "zz_dependencies.pth").write_text(site.getsitepackages()[0])
    shutil.copy(BIN / "dagster", scripts)
    (scripts / "dagster").write_text((BIN / "dagster").read_text().replace(str(BIN), str(scripts)))
    shutil.rmtree(copy)

    shutil.rmtree(project.path)
    project.path.mkdir()
    assert (
        str(packages)
        in project.run("python", "-c", "import lm_assets; print(lm_assets.__file__)", folder=scripts).stdout
    )
    project.run("lm-assets", "init", folder=scripts)
    recipe = project.path / "recipes/default.yaml"
    recipe.write_text(
        recipe.read_text().replace("HuggingFaceTB/SmolLM2-135M", json.dumps(str(project.model)))
    )
    project.materialize(folder=scripts)
    metrics = project.manifest("lora_adapter")["metrics"]
    assert metrics["val_loss"] < metrics["base_val_loss"]
