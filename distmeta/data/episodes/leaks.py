"""Remembers which classes or tasks some weights have met, so that no test is made of them."""

import collections
import hashlib
from collections.abc import Mapping
from typing import Any

from distmeta.core.source import SPLITS, Source
from distmeta.data.files.spelling import plain

# By kind and then by split. They are digests, as an export must not list patients by name.
Used = Mapping[str, Mapping[str, list[str]]]

_ANY_KIND, _CONTENTS = "", "contents"


def used_in(data: Source) -> Used:
    members, contents = data.members or {}, data.contents
    own = {
        split: [contents[x] for x in members.get(split, ()) if x in contents]
        for split in SPLITS[:2]
    }
    return {**_of(_kind(data), members), **({_CONTENTS: own} if contents else {})}


def recorded(record: Mapping[str, Any]) -> Used:
    """What a run or an export says its weights have met. Version 0.1.0 listed only its own."""
    return record["used"] if "used" in record else _of(_ANY_KIND, record.get("members"))


def union(*histories: Used) -> Used:
    merged: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for used in histories:
        for kind, splits in used.items():
            for split, digests in splits.items():
                merged[kind][split] = sorted({*merged[kind].get(split, ()), *digests})
    return dict(merged)


def seen(used: Used, data: Source, split: str) -> list[str]:
    """The members of that split which have served in an earlier one."""
    digests = {
        digest
        for kind in (_kind(data), _ANY_KIND, _CONTENTS)
        for earlier in SPLITS[: SPLITS.index(split)]
        for digest in used.get(kind, {}).get(earlier, ())
    }
    names = (data.members or {}).get(split, ())
    return sorted(x for x in names if not digests.isdisjoint((_digest(x), data.contents.get(x))))


def without_names(used: Used) -> Used:
    return {kind: splits for kind, splits in used.items() if kind == _CONTENTS}


def _of(kind: str, members: Mapping[str, Any] | None) -> Used:
    if not members:
        return {}
    return {kind: {split: sorted(map(_digest, members.get(split, ()))) for split in SPLITS[:2]}}


def _kind(data: Source) -> str:
    return data.held_out.kind if data.held_out else "classes"


def _digest(name: str) -> str:
    return hashlib.sha256(plain(str(name)).encode(errors="replace")).hexdigest()[:12]
