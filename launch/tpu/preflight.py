"""Finds out, before anything is requested, whether a job would run, and at about what cost."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distmeta.core.errors import DistmetaError, InputError
from distmeta.storage.cache import cache_path
from launch.tpu.bundle import Bundle
from launch.tpu.rental import Order

Figures = dict[str, Any]  # Those of `distmeta plan`, and what `check.py` adds.

# The variables that say how to reach the network and the bucket. A worker has none of the others.
_KEPT = re.compile(
    r"PATH|LANG|LC_.*|.*_PROXY|SSL_CERT_.*|.*_CA_BUNDLE|(GOOGLE|GCE|FSSPEC|TENSORSTORE|HF_HUB)_.*|"
    r"NO_GCE_CHECK|STORAGE_EMULATOR_HOST|HF_ENDPOINT",
    re.IGNORECASE,
)
_MOST_IDLE = 0.5
# The estimate's rule of thumb. No TPU was timed for it.
_SHARE_OF_PEAK, _STEP_SECONDS, _START_SECONDS = 0.2, 5e-4, 600
_PASSES = {"highest": 6, "float32": 6, "high": 3, "tensorfloat32": 3}  # Of bfloat16, for a product.


def planned(bundle: Bundle, order: Order, on_workers: Sequence[Path], scratch: Path) -> Figures:
    """Installs the bundle in `scratch` as a worker would, and plans the job there."""
    work, venv, home = bundle.folder / "work", scratch / "venv", scratch / "home"
    installing = {
        "DISTMETA_VENV": str(venv),
        "REQUIREMENTS": bundle.requirements,
        "PYTHON": sys.executable,
        "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),  # For uv.
        "UV_COMPILE_BYTECODE": "0",
    }
    setup = bundle.folder / "distmeta/tools/setup.sh"
    if subprocess.run([setup], cwd=work, env=os.environ | installing).returncode:
        raise InputError("The job's packages cannot be installed, so no TPU was requested.")

    home.mkdir()
    places = {  # Kept where they are, though the home folder is an empty one.
        "DISTMETA_CACHE": str(cache_path()),
        "CLOUDSDK_CONFIG": os.environ.get("CLOUDSDK_CONFIG", f"{Path.home()}/.config/gcloud"),
        "HF_HUB_CACHE": os.environ.get("HF_HUB_CACHE", f"{Path.home()}/.cache/huggingface/hub"),
    }
    kept = {name: x for name, x in os.environ.items() if _KEPT.fullmatch(name)}
    keys = [x for name, x in kept.items() if re.search("CREDENTIALS|CERT|CA_BUNDLE", name)]
    script = Path(__file__).with_name("check.py")
    settings = {
        "arguments": bundle.arguments,
        "accelerator": order.accelerator.name,
        "slices": order.accelerator.slices,
        "requirements": bundle.requirements,
        "places": {
            "shared": list(map(str, [scratch, script, *places.values(), *keys, *on_workers])),
            "project": os.getcwd(),
            "home": str(Path.home()),
        },
    }
    (scratch / "settings.json").write_text(json.dumps(settings))
    clean = kept | places | {"HOME": str(home), "TMPDIR": str(home), "JAX_PLATFORMS": "cpu"}
    command: list[str | Path] = [venv / "bin/python", "-P", "-B", script, scratch / "settings.json"]
    if subprocess.run(command, cwd=work, env=clean).returncode:
        raise InputError("The job fails, as shown above, with only what is shipped.")
    figures = json.loads((scratch / "figures.json").read_bytes())
    if "error" in figures:
        raise (InputError if figures["status"] == 2 else DistmetaError)(
            _explained(figures["error"])
        )
    return figures


def summary(figures: Figures, order: Order) -> str:
    chips, peak = order.accelerator.chips, order.accelerator.generation.peak_flops
    rate = _SHARE_OF_PEAK * peak / _PASSES.get(figures["precision"], 1)
    steps = figures["steps"] - figures["saved_step"]
    hours = chips * (_START_SECONDS + steps * (figures["flops"] / rate + _STEP_SECONDS)) / 3600
    lines = [
        f"{chips} chips: {figures['layout']}",
        f"memory      {figures['memory_bytes'] / 1e9:.3g} GB of a chip, of "
        f"{figures['usable_bytes'] / 1e9:.3g} usable, by the CPU's compiler",
        f"idle        {figures['idle_share']:.0%}",
        f"chip-hours  roughly {hours:,.1f} for {steps:,} steps, of a limit of {order.chip_hours:g}"
        + ". It may have to be launched again" * (hours > order.chip_hours),
    ]
    return "\n".join(f"# {line}" for line in lines)


def check_filled(figures: Figures, order: Order) -> None:
    if figures["idle_share"] <= _MOST_IDLE:
        return
    accelerator, tasks = order.accelerator, figures["tasks"]
    in_a_slice = accelerator.chips // accelerator.slices
    sizes = [n for n in range(1, in_a_slice + 1) if in_a_slice % n == 0]
    sharing = [n for n in sizes if tasks % (accelerator.chips // n) == 0][:1]
    settings = [f"-p TASKS={figures['slots']}", *(f"-p DEVICES_PER_TASK={n}" for n in sharing)]
    raise InputError(
        f"With {tasks} tasks, {figures['idle_share']:.0%} of the {accelerator.chips} chips would "
        f"compute padding. Fill them with {' or '.join(settings)}, take a TPU of "
        f"{tasks * figures['devices_per_task']} chips, or insist with --allow-idle."
    )


def _explained(error: str) -> str:
    if re.search("No module named|does not exist|No such file", error):
        error += (
            "\nThe workers have only the .py and .gin files below the current directory, and what "
            "--data, --ship and --requirements name."
        )
    return f"{error}\nNo TPU was requested."
