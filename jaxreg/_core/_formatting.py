"""Formats plain-text tables and lists, for printed results and error messages."""

from collections.abc import Iterable, Sequence


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with each non-printable character replaced by its escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[escape_control_characters(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines)


def join_truncated(items: list[str], separator: str, limit: int = 40) -> str:
    """Join the first `limit` of `items` with `separator`, and append the omitted count."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join(items[:limit] + rest)
