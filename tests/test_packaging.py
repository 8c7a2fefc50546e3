"""What the wheel holds, which way imports point, and what each command has to import."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.data import digits, write_parquet

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {"src/sluice": "sluice", **{name: f"sluice/{name}" for name in ("flows", "tasks", "deployments")}}

# A part may import from its own layer and from those below. Any part not named here is at the bottom.
LAYERS = [
    {"stages"},
    {"tasks"},
    {"flows", "deployments"},
    {"api", "loading", "bench", "demo", "demo_data"},
    {"cli", "__init__", "__main__"},
]
MAY_ATTACK = {"attacks", "bench", "demo", "demo_data", "cli"}
MAY_USE_PREFECT = {"flows", "tasks", "deployments"}

SERVICES = {"prefect", "great_expectations", "boto3", "botocore"}
UNNEEDED_BY_SCAN = SERVICES | {"matplotlib", "sklearn"}
HEAVY = UNNEEDED_BY_SCAN | {"torch", "timm", "pandas", "pyarrow", "openvino", "scipy"}


def sources():
    """Map the name that each source file has once installed to its path in the checkout."""
    return {
        f"{installed}/{path.relative_to(ROOT / folder).as_posix()}": path
        for folder, installed in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }


def test_the_wheel_holds_every_source_file_under_one_name(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    built = subprocess.run(build, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr

    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert "sluice/report/page.html" in names
    assert names == set(sources())


def imports(node):
    """Yield the modules that code imports when it runs, which leaves out `if TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_imports_point_down():
    def layer(part):
        return next((height for height, parts in enumerate(LAYERS, 1) if part in parts), 0)

    def allowed(part, module):
        package, _, rest = module.partition(".")
        if package.startswith("prefect"):
            return part in MAY_USE_PREFECT
        if package != "sluice":
            return True
        other = rest.partition(".")[0]
        return layer(other) <= layer(part) and (other != "attacks" or part in MAY_ATTACK)

    upward = {
        f"{name} imports {module}"
        for name, path in sources().items()
        if name.endswith(".py")
        for module in imports(ast.parse(path.read_bytes()))
        if not allowed(name.split("/")[1].removesuffix(".py"), module)
    }
    assert sorted(upward) == []


def packages_loaded_by(code, *arguments):
    """Run `code` in a new interpreter, and return the top-level packages that it has imported at its end."""
    report = "import atexit, sys; atexit.register(lambda: print('\\nLOADED', *sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"{report}\n{code}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return {name.partition(".")[0] for name in done.stderr.partition("LOADED")[2].split()}


def packages_of_command(*arguments):
    loaded = packages_loaded_by("import runpy; runpy.run_module('sluice', run_name='__main__')", *arguments)
    assert "typer" in loaded
    return loaded


def test_importing_the_package_is_light():
    assert packages_loaded_by("import sluice") & (HEAVY | {"numpy", "pydantic"}) == set()


def test_help_is_light():
    assert packages_of_command("--help") & HEAVY == set()


@pytest.mark.parametrize("command", ["status", "log"])
def test_looking_at_versions_is_light(command, template_store):
    assert packages_of_command(command, "--store", template_store) & HEAVY == set()


def test_a_scan_imports_only_what_it_needs(store, tmp_path):
    batch = write_parquet(tmp_path / "batch.parquet", *digits(900, 940))
    assert packages_of_command("scan", batch, "--store", store) & UNNEEDED_BY_SCAN == set()


def test_the_numerical_parts_import_no_service():
    modules = [
        name.removesuffix(".py").replace("/", ".")
        for name in sources()
        if name.endswith(".py") and name.split("/")[1] in {"model", "defence", "attacks"}
    ]
    # A module for an optional runtime cannot be imported where that runtime is not installed.
    code = (
        "import contextlib, importlib\n"
        "for name in sys.argv[1:]:\n"
        "    with contextlib.suppress(ModuleNotFoundError): importlib.import_module(name)"
    )
    loaded = packages_loaded_by(code, *modules)
    assert "torch" in loaded and loaded & SERVICES == set()
