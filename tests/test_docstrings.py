"""Every public docstring has its arguments or fields, its result and an example."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from docs import conf

INDEX = (Path(conf.__file__).parent / "api.rst").read_text("utf-8")
PUBLIC = {
    f"jaxreg.{name}": pkgutil.resolve_name(f"jaxreg.{name}")
    for name in re.findall(r"^(?: {3}|\.\. data:: )([\w.]+)$", INDEX, re.M)
}
CLASSES = {name: x for name, x in PUBLIC.items() if inspect.isclass(x)}
MEMBERS = {
    f"{name}.{attribute}": member
    for name, cls in CLASSES.items()
    for attribute, member in conf.list_public_members(cls).items()
}
FUNCTIONS = {name: x for name, x in (PUBLIC | MEMBERS).items() if inspect.isroutine(x)}


def get_section(obj, heading):
    """Return the body of `heading` in the docstring of `obj`, never an inherited one."""
    match = re.search(rf"^{heading}:\n((?: {{4}}.*\n?)+)", inspect.cleandoc(obj.__doc__), re.M)
    return match[1] if match else ""


def list_documented_names(obj, heading):
    return sorted(re.findall(r"^ {4}(\w+): \S", get_section(obj, heading), re.M))


def list_parameter_names(obj):
    return sorted(x.name for x in conf.list_parameters(obj))


def list_field_names(cls):
    if issubclass(cls, enum.Enum):
        return sorted(cls.__members__)
    if dataclasses.is_dataclass(cls):
        return sorted(x.name for x in dataclasses.fields(cls) if not x.name.startswith("_"))
    return sorted(getattr(cls, "_fields", ()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_documents_parameters_and_result(name):
    function = FUNCTIONS[name]
    assert list_documented_names(function, "Args") == list_parameter_names(function)
    if inspect.signature(function).return_annotation is not None:
        assert get_section(function, "Returns")


@pytest.mark.parametrize("name", CLASSES)
def test_class_documents_parameters_or_fields(name):
    cls = CLASSES[name]
    if get_section(cls, "Args"):
        assert list_documented_names(cls, "Args") == list_parameter_names(cls)
    else:
        assert list_documented_names(cls, "Attributes") == list_field_names(cls)
        is_plain = inspect.isabstract(cls) or issubclass(cls, Exception)
        assert list_field_names(cls) or is_plain, "The docstring has no Args section."


@pytest.mark.parametrize("name", FUNCTIONS | CLASSES)
def test_docstring_has_example(name):
    assert ">>> " in (FUNCTIONS | CLASSES)[name].__doc__


@pytest.mark.parametrize("name", [name for name in MEMBERS if name not in FUNCTIONS])
def test_property_has_docstring(name):
    assert MEMBERS[name].__doc__


@pytest.mark.parametrize(
    ("name", "inherited"),
    [
        ("jaxreg.Solution", ["residual", "converged"]),
        ("jaxreg.Tuning", ["fold_losses", "one_se_strength"]),
        ("jaxreg.linear.CrossValidation", ["standard_error", "at_edge"]),
        ("jaxreg.linear.Model", ["status", "message"]),
    ],
)
def test_reference_includes_members_of_private_base(name, inherited):
    cls = PUBLIC[name]
    documented = {*conf.list_public_members(cls), *list_documented_names(cls, "Attributes")}
    assert documented >= set(inherited)


@pytest.mark.parametrize(
    "suffix",
    [
        "",
        ".augment",
        ".estimators",
        ".layers.linen",
        ".layers.nnx",
        ".linear",
        ".optuna",
        ".plot",
        ".ranges",
    ],
)
def test_reference_lists_all_exported_names(suffix):
    module = importlib.import_module(f"jaxreg{suffix}")
    exported = (getattr(module, name) for name in module.__all__)
    assert [x for x in exported if not inspect.ismodule(x) and x not in PUBLIC.values()] == []
