"""Checks the package against the layer table and the rules in docs/architecture.md."""

import ast
import collections
import graphlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "jaxreg"
FILES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})
TABLE = (ROOT / "docs/architecture.md").read_text("utf-8").split("## ")[1]
LAYER_INDEX = {
    part: row
    for row, cell in enumerate(re.findall(r"^\| (`.*?) \|", TABLE, re.M))
    for part in re.findall(r"`(\w+)`", cell)
}


def get_layer(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def list_imported_names(nodes):
    """Yield each imported name, as the list of its dotted parts."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_layer_table_is_complete():
    assert set(LAYER_INDEX) == set(map(get_layer, FILES))


def test_imports_follow_layer_order():
    upward = [
        f"{file.relative_to(ROOT)} imports {'.'.join(name)}"
        for file in FILES
        for name in list_imported_names(ast.walk(ast.parse(file.read_text("utf-8"))))
        if name[0] == "jaxreg" and name[1:2] != [get_layer(file)]
        if LAYER_INDEX.get(".".join(name[1:2]), -1) <= LAYER_INDEX[get_layer(file)]
    ]
    assert not upward


def test_third_party_imports_are_public_and_extras_are_lazy():
    required = {"jax", "jaxreg", "numpy", "optax", "scipy", *sys.stdlib_module_names}
    for file in FILES:
        tree = ast.parse(file.read_text("utf-8"))
        assert {name[0] for name in list_imported_names(tree.body)} <= required, file
        third_party = [
            name for name in list_imported_names(ast.walk(tree)) if name[0] != "jaxreg"
        ]
        assert not any(part.startswith("_") for name in third_party for part in name), file


def list_internal_imports(file):
    """Return the jaxreg names that `file` imports, including local and type-only imports."""
    names = list_imported_names(ast.walk(ast.parse(file.read_text("utf-8"))))
    return [name[1:] for name in names if name[0] == "jaxreg"]


def test_cross_package_imports_use_init():
    private_imports = [
        f"{file.relative_to(ROOT)} imports {'.'.join(name)}"
        for file in [*FILES, PACKAGE / "__init__.py"]
        for name in list_internal_imports(file)
        if name != ["_legacy_pickles"]
        if name[0] != get_layer(file) and (len(name) > 2 or name[-1].startswith("_"))
    ]
    assert not private_imports


def find_defining_file(name):
    """Return the file of the module `name`, or of the module that `name` is imported from."""
    for parts in (name, name[:-1]):
        for file in (
            PACKAGE.joinpath(*parts, "__init__.py"),
            PACKAGE / f"{'/'.join(parts)}.py",
        ):
            if file.exists():
                return file
    raise AssertionError(name)


def test_imports_are_acyclic():
    graph = {file: set(map(find_defining_file, list_internal_imports(file))) for file in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_each_package_has_test_directory():
    packages = {x.name.lstrip("_") for x in PACKAGE.iterdir() if (x / "__init__.py").exists()}
    assert packages == {x.parent.name for x in ROOT.glob("tests/*/test_*.py")}


def test_training_does_not_name_optimizer_wrappers():
    wrappers = re.compile(
        "sparsify|proximal|decoupled|keep_?zeros|lookahead|schedule_?free", re.I
    )
    for file in (x for x in FILES if get_layer(x) in ("training", "tuning")):
        code = re.sub(r'(?s)""".*?"""', "", file.read_text("utf-8"))
        assert not wrappers.findall(code), file


def test_compression_subpackages_use_only_calibration():
    edges = {
        (file.parent.name, ".".join(name[1:-1]))
        for file in PACKAGE.glob("compression/*/*.py")
        for name in list_internal_imports(file)
        if name[0] == "compression" and name[1] != file.parent.name
    }
    assert {imported for _, imported in edges} == {"calibration"}
    assert ("export", "calibration") not in edges


def test_directories_are_at_most_two_deep():
    assert max(len(file.relative_to(PACKAGE).parts) for file in FILES) <= 3


def test_class_names_are_unique():
    counts = collections.Counter(
        node.name
        for file in FILES
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ClassDef)
    )
    # The public NNX and Linen layers are both named after the Flax layers that they replace.
    assert [name for name, count in counts.items() if count > 1] == ["Dropout"]


def test_unstable_jax_apis_are_confined_to_jax_compat():
    unstable = re.compile(
        r"jax\.(core|extend|experimental|interpreters)\b|\.bind\(|source_info"
    )
    users = [file.name for file in FILES if unstable.search(file.read_text("utf-8"))]
    assert users == ["_jax_compat.py"]
