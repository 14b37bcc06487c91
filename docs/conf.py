"""Sphinx configuration. `scripts/build-docs` builds the site."""

import inspect
import itertools
import pkgutil

import jaxreg

project = "jaxreg"
release = jaxreg.__version__
extensions = ["myst_parser", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
templates_path = ["_templates"]

# Docstrings mark code with single backticks, as the Markdown pages do.
default_role = "code"
myst_heading_anchors = 3
napoleon_use_ivar = True
napoleon_use_rtype = False
# The annotations use private aliases. Each docstring describes what a parameter accepts.
autodoc_typehints = "none"
napoleon_attr_annotations = False
autodoc_preserve_defaults = True


def is_private_class(cls):
    is_exported = getattr(jaxreg, cls.__name__, None) is cls
    return cls.__module__.startswith("jaxreg") and not is_exported


def list_public_members(cls):
    """Return the methods and properties that the reference shows for `cls`, by name.

    These are defined by `cls` or its private bases. Overrides of a public base's members are
    documented on that base, and members marked `:meta private:` are omitted.
    """
    owners = [cls, *itertools.takewhile(is_private_class, cls.__mro__[1:])]
    public_bases = [x for x in cls.__mro__[len(owners) :] if x.__module__.startswith("jaxreg")]
    inherited = set().union(*map(vars, public_bases))
    return {
        name: getattr(cls, name)
        for owner in owners
        for name, member in vars(owner).items()
        if isinstance(member, (property, classmethod)) or inspect.isfunction(member)
        if name not in inherited and (name == "__call__" or not name.startswith("_"))
        if ":meta private:" not in (inspect.getdoc(getattr(cls, name)) or "")
    }


def list_parameters(obj):
    """Return the parameters of a function or of a class's constructor, without `self`."""
    # The signature of an NNX class is that of its metaclass, (*args, **kwargs).
    function = obj.__init__ if inspect.isclass(obj) else obj
    return [x for x in inspect.signature(function).parameters.values() if x.name != "self"]


def format_class_signature(cls):
    """Return the constructor's signature, or "" for a class that only jaxreg constructs."""
    if "Args:" not in cls.__doc__:
        return ""
    # Linen adds `parent` and `name` to every module.
    parameters = [x for x in list_parameters(cls) if x.name not in ("parent", "name")]
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))


def replace_class_signature(app, what, name, obj, options, signature, return_annotation):
    return (format_class_signature(obj), None) if what == "class" else None


autosummary_context = {"list_members": lambda x: list_public_members(pkgutil.resolve_name(x))}
# Sphinx cannot pickle that function, and every build starts from a fresh environment.
suppress_warnings = ["config.cache"]


def setup(app):
    app.connect("autodoc-process-signature", replace_class_signature)
