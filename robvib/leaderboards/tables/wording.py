"""Names and lists of names, as they appear in sentences and cells."""

from collections.abc import Sequence

MAX_LISTED_NAMES = 4
MAX_SHORT_NAME_LENGTH = 24


def make_printable(text: str) -> str:
    """Show control characters as escapes, so that a name can neither add lines nor hide any."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten_name(name: str) -> str:
    """For narrow formats."""
    limit = MAX_SHORT_NAME_LENGTH
    return name if len(name) <= limit else f"{name[: limit - 3]}..."


def join_words(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def join_row_names(names: Sequence[str]) -> str:
    """Like `join_words`, but a long list ends with the count of the remaining rows."""
    if len(names) <= MAX_LISTED_NAMES:
        return join_words(names)
    shown = names[: MAX_LISTED_NAMES - 1]
    return join_words([*shown, f"{len(names) - len(shown)} other rows"])
