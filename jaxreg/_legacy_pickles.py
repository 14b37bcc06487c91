"""Lets pickles from 0.1.0 and 0.2.0 find the classes that have since moved.

A pickle names each class by its private module path. Optimizer states, fitted estimators,
penalties and results all contain such classes.
"""

import pkgutil
import sys
import types

# Each former module that held only classes which this module has now, under the same names.
_MOVED_MODULES = {
    "augment": """augment._steps._crop augment._steps._geometric augment._steps._one_of
        augment._steps._photometric augment._steps._policies augment._steps._tonal""",
    "compression.export._report": "pruning._report",
    "compression.pruning": """pruning._keep_zeros pruning._sparsify._cutoffs
        pruning._sparsify._sparsify transforms._cutoffs transforms._keep_zeros
        transforms._sparsify""",
    "penalties": """penalties._families._l1 penalties._families._groups._group_lasso
        penalties._families._groups._max_norm""",
    "selection._layout_spec": "selection._layouts._layout_spec",
    "selection._roles": "selection._named_roles",
    "selection._tied_units": "selection._layouts._tied_units",
    "transforms": "transforms._links",
    "tuning": "tuning._diagnosis._report tuning._search._between",
}
# For each current module, the current class name of each former one.
_RENAMED_CLASSES = {
    "compression.export._report": {"Row": "SparsityRow"},
    "selection._roles": {"Role": "LeafRole"},
    "selection._selectors": {
        "Glob": "_GlobSelector",
        "_ByRole": "_RoleSelector",
        "_Combined": "_CombinedSelector",
        "_Mask": "_MaskSelector",
        "_Not": "_CombinedSelector",
    },
}


def register_legacy_names() -> None:
    """Add the former module paths to `sys.modules`, and the former class names to modules."""
    for current, former_paths in _MOVED_MODULES.items():
        module = pkgutil.resolve_name(f"jaxreg.{current}")
        for path in (f"jaxreg.{x}" for x in former_paths.split()):
            sys.modules[path] = module
            # Importing a module imports its parents first.
            while (path := path.rpartition(".")[0]) not in sys.modules:
                sys.modules[path] = types.ModuleType(path)
    for current, names in _RENAMED_CLASSES.items():
        namespace = vars(sys.modules[f"jaxreg.{current}"])
        namespace.update({former: namespace[name] for former, name in names.items()})
