"""The rules of CONTRIBUTING.md that the linters do not check."""

import re
import tomllib

from tests.support.helpers import ROOT

TESTS = sorted((ROOT / "tests").rglob("*.py"))


def packages_in(folder):
    return {path.parent for path in folder.rglob("__init__.py")}


def test_all_but_a_few_modules_lie_in_packages():
    assert {path.stem for path in ROOT.glob("pipeline/*.py")} == {"__init__", "__main__", "training"}
    assert {path.stem for path in ROOT.glob("middleware/*.py")} == {"__init__", "recipes"}


def test_the_import_contract_gives_every_package_a_layer():
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    packages = {f"pipeline.{path.parent.name}" for path in ROOT.glob("pipeline/*/__init__.py")}
    assert packages - {name for layer in layers for name in layer.split(" | ")} == set()


def test_each_folder_of_tests_mirrors_a_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in TESTS}
    mirrored = {ROOT / folder for folder in folders if folder.parts[:1] in [("pipeline",), ("middleware",)]}
    assert mirrored - packages_in(ROOT / "pipeline") - packages_in(ROOT / "middleware") == set()


def test_no_test_imports_another_test_module_or_a_benchmark():
    forbidden = re.compile(
        r"(from|import) (benchmarks\b|tests\.(?!support|release|conftest)\w|tests[\w.]*(\.| import )test_)"
    )
    assert [path.name for path in TESTS if forbidden.search(path.read_text())] == []


def test_no_source_file_imports_our_own_modules_by_a_string():
    by_string = re.compile(r"""(import_\w+|resolve_name|__import__|run_module)\(\s*f?["'](pipeline|middleware)\b""")
    source = [*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("middleware/**/*.py")]
    assert by_string.search('import_object("middleware.recipes:on_policy", "recipe")')
    assert [path.name for path in source if by_string.search(path.read_text())] == []
