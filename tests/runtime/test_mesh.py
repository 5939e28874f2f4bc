import dataclasses
import itertools

import numpy as np

from distmeta.runtime import mesh


@dataclasses.dataclass(frozen=True)
class Chip:
    """Of a v4 slice of 2x4x4, where a host has 2x2x1."""

    id: int
    coords: tuple
    slice_index: int
    process_index: int
    core_on_chip: int = 0
    platform: str = "tpu"
    device_kind: str = "TPU v4"


def test_the_chips_that_share_a_task_are_a_line_of_one_slice(monkeypatch):
    places = itertools.product(range(2), range(2), range(4), range(4))
    chips = [
        Chip(i, (x, y, z), number, process_index=8 * number + 2 * z + y // 2)
        for i, (number, x, y, z) in enumerate(places)
    ]
    monkeypatch.setattr(mesh, "Mesh", lambda devices, names: devices)
    rows = mesh.make_mesh(list(np.random.default_rng(0).permutation(chips)), 4)
    assert sorted(chip.id for chip in rows.flat) == list(range(64))
    for row in rows:
        spans = np.ptp([chip.coords for chip in row], axis=0)
        assert (len({chip.slice_index for chip in row}), sorted(spans)) == (1, [0, 0, 3])
