"""Episodes that each come from one of several sources."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from distmeta.core.addresses import Addresses, first_step
from distmeta.core.checks import Positive, Seed, checked
from distmeta.core.episode import Episode, take
from distmeta.core.errors import InputError, some
from distmeta.core.source import SPLITS, HeldOut, Source
from distmeta.core.trees import described_shapes
from distmeta.data.episodes import leaks


@checked
def mixture(
    sources: Sequence[Source] | Mapping[str, Source],
    weights: Sequence[Positive] | None = None,
    seed: Seed = 0,
) -> Source:
    """Draws each episode's source at random. Results give a score for each, and one for all.

    Args:
      sources: Of episodes with the same shapes. Give them by name if their own names repeat.
      weights: In proportion to each source's share of the episodes. By default, equal.
      seed: Fixes the evaluation episodes.
    """
    names = list(sources) if isinstance(sources, Mapping) else [source.name for source in sources]
    members = list(sources.values() if isinstance(sources, Mapping) else sources)
    shares = np.ones(len(members)) if weights is None else np.array(weights, float)
    if not members or len(set(names)) < len(names):
        raise InputError(f"A mixture needs sources with distinct names, but has {names}.")
    if len(shares) != len(members):
        raise InputError(f"The mixture has {len(members)} sources, but {len(shares)} weights.")
    for split in ("train", "val"):
        _check_shapes(dict(zip(names, _first_tasks(members, split), strict=True)))
    _check_splits(dict(zip(names, members, strict=True)))
    class_counts = [task.class_count for task in _first_tasks(members, "train")]
    numbered = all(count is not None for count in class_counts)

    # One source's promise of no padding does not hold for the others.
    maskless = {
        name: None
        for name in ("support_mask", "query_mask")
        if any(getattr(task, name) is None for task in _first_tasks(members, "train"))
    }

    def choose(addresses: Addresses) -> np.ndarray:
        return np.searchsorted(np.cumsum(shares)[:-1], addresses.uniform("source") * shares.sum())

    def sample(addresses: Addresses) -> Episode:
        chosen = choose(addresses)
        parts = []
        for number in np.unique(chosen):
            part = members[number].sample(addresses[chosen == number])
            if numbered:  # Each source's classes follow those of the sources before it.
                classes = np.where(part.classes < 0, -1, part.classes + sum(class_counts[:number]))
                total = np.full_like(part.class_count, sum(class_counts))
                part = part._replace(classes=classes, class_count=total)
            else:
                part = part._replace(classes=None, class_count=None)
            parts.append(part._replace(**maskless))
        order = np.argsort(np.argsort(chosen, kind="stable"))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *parts)

    def drawn_on(addresses: Addresses) -> np.ndarray:
        chosen = choose(addresses)
        # Each episode of a source that holds nothing out stands for itself.
        own = [
            s.held_out.of(addresses) if s.held_out else addresses.indices[:, None] for s in members
        ]
        width = max(x.shape[1] for x in own)
        padded = np.stack([np.pad(x, ((0, 0), (0, width - x.shape[1])), "edge") for x in own])
        return padded[chosen, np.arange(len(chosen))] * len(members) + chosen[:, None]

    named = dict(zip(names, members, strict=True))
    kinds = sorted({source.held_out.kind for source in members if source.held_out})
    listed = [source.members for source in members if source.members]
    return Source(
        name="+".join(names),
        sample=sample,
        thread_safe=all(source.thread_safe for source in members),
        origin=lambda addresses: np.array(names)[choose(addresses)],
        seed=seed,
        split_name="+".join(source.split_name or "none" for source in members),
        digest=hashlib.sha256(json.dumps([s.digest for s in members]).encode()).hexdigest(),
        members={part: [name for each in listed for name in each[part]] for part in SPLITS},
        held_out=HeldOut(" and ".join(kinds), drawn_on) if kinds else None,
        settings={"weights": shares.tolist(), **{name: s.settings for name, s in named.items()}},
    )


def _first_tasks(sources: Sequence[Source], split: str) -> list[Episode]:
    first = first_step(0, split, np.zeros(1, int), training=split == "train")
    return [source.sample(first) for source in sources]


def _check_splits(sources: Mapping[str, Source]) -> None:
    for (name, source), (other, rest) in itertools.permutations(sources.items(), 2):
        used = leaks.used_in(rest)
        # Every set of arrays numbers its classes from 0, so of numbers only the content tells.
        shared = [x for x in leaks.seen(used, source, "test") if not x.isdecimal()]
        if shared := shared or leaks.seen(leaks.without_names(used), source, "test"):
            raise InputError(
                f"{name} tests on {some(shared)}, which {other} trains or validates on. Give the "
                "sources one split, or make them one source."
            )


def _check_shapes(tasks: Mapping[str, Episode]) -> None:
    shapes = {
        name: ", ".join(
            described_shapes(take(x, 0)) for x in (*task[:4], *task[7:]) if jax.tree.leaves(x)
        )
        for name, task in tasks.items()
    }
    if scaled := [name for name, task in tasks.items() if task.units is not None]:
        raise InputError(f"{scaled[0]} has units of its own, so it cannot be part of a mixture.")
    if len(set(shapes.values())) > 1:
        listing = "".join(f"\n  {name}: {shape}" for name, shape in shapes.items())
        raise InputError(
            "The sources of a mixture must agree in image size, colour and episode size. Their "
            f"support and query arrays are:{listing}"
        )
