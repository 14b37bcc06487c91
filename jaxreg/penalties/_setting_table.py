"""Resolves which entry of a tree-valued setting applies to each selected leaf.

An entry is *literal* if its keys lead to a node of the parameters. Any other entry is a
*pattern* if its path contains "*", or matches a leaf as a glob or as a "/"-joined prefix.
A setting without patterns is a plain prefix tree. Otherwise the narrowest matching entry
applies. The order of the keys cannot decide, because JAX sorts them when it flattens a dict.
"""

import dataclasses
import re

from jaxreg._core import (
    Keys,
    Leaf,
    PrefixTable,
    PyTree,
    TreeIndex,
    flatten_with_paths,
    is_absent,
    join_truncated,
    matches_glob,
)

_PATTERN_CHARACTER = re.compile(r"[*?[/]")


def has_pattern_syntax(setting: PyTree) -> bool:
    """Return whether a key of `setting` could be a pattern, for some parameters."""
    keys = (key for source in flatten_with_paths(setting) for key in source.keys)
    return any(map(_PATTERN_CHARACTER.search, keys))


def _matches_path(path: str, pattern: str) -> bool:
    return matches_glob(path, pattern) or path.startswith(f"{pattern}/")


@dataclasses.dataclass(frozen=True, eq=False)
class SettingEntry:
    """One leaf of a setting, with the parameters that it matches.

    Attributes:
        source: The leaf of the setting.
        is_literal: Whether its keys lead to a node of the parameters.
        matches: The keys of all leaves that it matches.
        selected_matches: The keys of those that the penalty selects.
    """

    source: Leaf
    is_literal: bool
    matches: frozenset[Keys]
    selected_matches: frozenset[Keys]

    def is_narrower(self, other: "SettingEntry") -> bool:
        """Return whether this entry takes precedence over `other`."""
        if self.selected_matches != other.selected_matches:
            return self.selected_matches < other.selected_matches
        if self.matches != other.matches:
            return self.matches < other.matches
        # For equal matches, compare the text: "*" matches "*/kernel", but not the reverse.
        own_path, other_path = self.source.path, other.source.path
        return _matches_path(own_path, other_path) and not _matches_path(other_path, own_path)


def _match_entries(setting: PyTree, selected: list[Leaf]) -> list[SettingEntry]:
    """Return all entries of `setting` if one of them is a pattern, and otherwise none."""
    if not (selected and has_pattern_syntax(setting)):
        return []
    tree, selected_keys = selected[0].tree, {leaf.keys for leaf in selected}
    subtrees = _group_by_prefix(tree)
    absent_keys = {keys for keys, value in tree.values.items() if is_absent(value)}
    entries, has_pattern = [], False
    for source in flatten_with_paths(setting):
        # optax.masked may replace a whole subtree by one absent leaf.
        masked_keys = absent_keys.intersection(_list_prefixes(source.keys))
        literal_matches = subtrees.get(source.keys) or masked_keys
        pairs = zip(tree.values, tree.paths, strict=True)
        pattern = source.path
        matches = frozenset(
            literal_matches or (keys for keys, path in pairs if _matches_path(path, pattern))
        )
        has_pattern |= not literal_matches and (bool(matches) or "*" in pattern)
        entries.append(
            SettingEntry(source, bool(literal_matches), matches, matches & selected_keys)
        )
    return entries if has_pattern else []


def _list_prefixes(keys: Keys) -> list[Keys]:
    return [keys[:length] for length in range(len(keys) + 1)]


def _group_by_prefix(tree: TreeIndex) -> dict[Keys, set[Keys]]:
    """Map the keys of each node of `tree` to the keys of the leaves under it."""
    subtrees: dict[Keys, set[Keys]] = {}
    for keys in tree.values:
        for prefix in _list_prefixes(keys):
            subtrees.setdefault(prefix, set()).add(keys)
    return subtrees


class SettingTable:
    """Looks up the value of `setting` for each of the `selected` leaves.

    `name` identifies the setting in error messages. Unless `allow_empty` is set, every entry of
    a setting with patterns must match a leaf, since a misspelled key would get the default.
    """

    def __init__(
        self, name: str, setting: PyTree, selected: list[Leaf], *, allow_empty: bool
    ) -> None:
        self._name = name
        self._parameter_values = selected[0].tree.values if selected else {}
        self._prefix_table = PrefixTable(name, setting)
        self._entries = _match_entries(setting, selected)
        for entry in self._entries:
            if not (entry.matches or allow_empty):
                paths = join_truncated(list(map(repr, selected[0].tree.paths)), ", ")
                raise ValueError(
                    f"The key {entry.source.label} of {name} matches no leaf. Correct or "
                    f"remove it, or pass allow_empty=True. The paths are {paths}."
                )
        self._sources = {x: self._find_source(x) for x in selected} if self._entries else {}

    def _find_source(self, leaf: Leaf) -> Leaf:
        """Return the leaf of the setting that applies to the parameter `leaf`."""
        candidates = [entry for entry in self._entries if leaf.keys in entry.matches]
        if not candidates:
            raise ValueError(
                f"{self._name} has no key that matches the selected leaf {leaf.label}. Add a "
                "default under the key '*', or exclude the leaf with where=."
            )
        for entry in candidates:
            if all(entry.is_narrower(other) for other in candidates if other is not entry):
                return entry.source
        conflicts = [x for x in candidates if not any(y.is_narrower(x) for y in candidates)]
        labels = " and ".join(entry.source.label for entry in conflicts or candidates)
        raise ValueError(
            f"The keys {labels} of {self._name} conflict for {leaf.label}: none matches a "
            "strict subset of the others' leaves, and their order is ignored. Remove one, or "
            f"add a narrower key such as {leaf.label}."
        )

    def get_value(self, leaf: Leaf) -> PyTree:
        """Return the value for `leaf`, and raise `ValueError` if it is absent."""
        if not self._sources:
            return self._prefix_table.get_required(leaf)
        if is_absent(value := self._sources[leaf].value):
            raise ValueError(f"{self._name} is None for the selected leaf {leaf.label}.")
        return value

    def get_key(self, leaf: Leaf) -> str | None:
        """Return the key that applies to `leaf`, or None if the setting has no patterns."""
        return self._sources[leaf].path if self._sources else None

    def find_unselected_patterns(self) -> list[Leaf]:
        """Return the leaves of the setting whose patterns match only unselected parameters."""
        return [
            entry.source
            for entry in self._entries
            if entry.matches and not (entry.is_literal or entry.selected_matches)
            # A leaf that optax.partition hides may be selected in another partition.
            if not any(is_absent(self._parameter_values[keys]) for keys in entry.matches)
            if not is_absent(entry.source.value)
        ]
