"""Offline pip installations into new virtual environments outside the checkout."""

import ast
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLUGIN_ROOT = ROOT / "plugins" / "visionkit-example"
PROJECT_FILES = ("pyproject.toml", "README.md", "LICENSE", ".gitignore", ".gitattributes")


def run_command(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))
    }
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


class VirtualEnvironment:
    """A virtual environment that imports its dependencies from the current one through a .pth file.

    Nested .pth files are not processed, so the editable installation of the checkout is not importable.
    """

    def __init__(self, directory):
        self.directory = directory
        venv.create(directory / "venv", symlinks=sys.platform != "win32")
        paths = sysconfig.get_paths("venv", {"base": str(directory / "venv")})
        self.site_packages = Path(paths["purelib"])
        self.scripts_directory = Path(paths["scripts"])
        dependency_paths = [path for path in sys.path if path.endswith("-packages")]
        (self.site_packages / "dependencies.pth").write_text("\n".join(dependency_paths))

    def run_program(self, program, *arguments):
        return run_command(self.scripts_directory / program, *arguments, cwd=self.directory)

    def install_packages(self, *arguments):
        offline_flags = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
        self.run_program("python", "-m", "pip", "install", *offline_flags, *arguments)
        module_path = self.run_program("python", "-c", "import visionkit; print(visionkit.__file__)").strip()
        assert Path(module_path).resolve().is_relative_to(self.site_packages.resolve())

    def train_and_predict(self, photos, *options):
        """Train on `photos` and return the accuracy of `visionkit predict` on them in a new process."""
        self.run_program(
            "visionkit", "train", photos, "--out", "run", "--epochs", "8", "--batch-size", "8", *options
        )
        assert (self.directory / "run" / "report.html").stat().st_size
        output = self.run_program("visionkit", "predict", "run", photos, "--json")
        predictions = [json.loads(line) for line in output.splitlines()]
        assert len(predictions) == len(list(photos.rglob("*.png")))
        correct_count = sum(
            prediction["label"] == Path(prediction["path"]).parent.name for prediction in predictions
        )
        return correct_count / len(predictions)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT, cwd=directory)
    return next(directory.glob("*.whl"))


def test_wheel_contains_exactly_package_files(wheel):
    source_paths = [
        path for path in (ROOT / "visionkit").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    ]
    with zipfile.ZipFile(wheel) as archive:
        member_names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert member_names == {path.relative_to(ROOT).as_posix() for path in source_paths}


def test_git_url_installation_matches_wheel(wheel, tmp_path):
    # Create a repository from the working tree, so that uncommitted changes are tested too.
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "visionkit", repository / "visionkit")
    for name in PROJECT_FILES:
        shutil.copy(ROOT / name, repository)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        run_command("git", *settings, *command, cwd=repository)
    environment = VirtualEnvironment(tmp_path)
    environment.install_packages("--no-compile", f"git+{repository.as_uri()}")
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if ".dist-info/" not in name):
            assert (environment.site_packages / name).read_bytes() == archive.read(name)
    assert environment.run_program("visionkit", "--version").startswith("visionkit ")


def test_installed_wheel_trains_with_example_plugin_and_reports_its_absence(wheel, photos, tmp_path, cli):
    environment = VirtualEnvironment(tmp_path)
    environment.install_packages(wheel, PLUGIN_ROOT)

    assert re.search(r"se_resnet +visionkit-example", environment.run_program("visionkit", "list", "models"))
    component_options = (
        "--model",
        "se_resnet",
        "--loss",
        "balanced_softmax",
        "--set",
        'augmentations=[{name="speckle"}]',
    )
    assert environment.train_and_predict(photos, *component_options) > 0.8
    status, _, stderr = cli("predict", tmp_path / "run", photos)  # this process does not have the plugin
    assert status == 1
    assert "visionkit-example" in stderr


def read_project_metadata(project_root):
    return tomllib.loads((project_root / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def normalize_package_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def iterate_imports(directory):
    """Yield (module name, imported names) for each absolute import in the Python files under `directory`."""
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((alias.name, []) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module, [alias.name for alias in node.names]


@pytest.mark.parametrize(
    ("project_root", "package", "excluded_extras"),
    [
        (ROOT, "visionkit", ("dev", "docs", "benchmarks")),
        (ROOT, "tests", ("benchmarks",)),
        (PLUGIN_ROOT, "visionkit_example", ()),
    ],
    ids=["library", "tests", "plugin"],
)
def test_imported_packages_are_declared_dependencies(project_root, package, excluded_extras):
    project = read_project_metadata(project_root)
    extras = project.get("optional-dependencies", {})
    groups = [project["dependencies"], *(extras[name] for name in extras if name not in excluded_extras)]
    declared_packages = {normalize_package_name(requirement) for group in groups for requirement in group}
    exempt_modules = {"visionkit", package, "benchmarks", *sys.stdlib_module_names}
    distributions = metadata.packages_distributions()
    modules = {module.partition(".")[0] for module, _ in iterate_imports(project_root / package)}
    undeclared_modules = {
        module
        for module in modules - exempt_modules
        if not declared_packages & set(map(normalize_package_name, distributions.get(module, [module])))
    }
    assert undeclared_modules == set()


@pytest.mark.parametrize("project_root", [ROOT, PLUGIN_ROOT], ids=["library", "plugin"])
def test_dependencies_exclude_unrelated_pypi_package_visionkit(project_root):
    project = read_project_metadata(project_root)
    groups = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
    assert "visionkit" not in {
        normalize_package_name(requirement) for group in groups for requirement in group
    }


def test_example_plugin_imports_only_public_names():
    imports = [
        (module, names) for module, names in iterate_imports(PLUGIN_ROOT) if module.startswith("visionkit.")
    ]
    assert imports
    for module, names in imports:
        assert module.count(".") == 1
        assert module == "visionkit.errors" or set(names) <= set(importlib.import_module(module).__all__)
