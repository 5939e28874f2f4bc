"""One name, however it was typed or saved."""

import collections
import logging
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from distmeta.core.errors import some

log = logging.getLogger(__name__)


def plain(name: str) -> str:
    """A name however it is typed or saved: `Pump  A` is `pump a`, and `007` is `7`."""
    name = " ".join(name.casefold().split())
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def one_spelling(names: Sequence[str]) -> dict[str, str]:
    """From each of these distinct names that has another spelling among them to the first one."""
    alike = [family for family in families(names, plain) if len(family) > 1]
    if alike:
        log.warning("Each of these is taken for one name: %s.", some(alike, 10))
    return {name: family[0] for family in alike for name in family[1:]}


def families(names: Iterable[str], family_of: Callable[[str], str]) -> list[list[str]]:
    """The names in sorted groups, in the order of each group's first."""
    found = collections.defaultdict(list)
    for name in sorted(names):
        found[family_of(name)].append(name)
    return list(found.values())


def composed(name: str) -> str:
    """One spelling of a name. macOS stores an accent apart from its letter, and editors do not."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
