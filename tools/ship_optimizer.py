"""Makes a finished run of `mnist_celo` the weights of `distmeta.pretrained_optimizer`.

Usage: python -m tools.ship_optimizer RUN
"""

import json
import sys
from pathlib import Path

from distmeta.core.named_arrays import named_arrays
from distmeta.learners.optimizers.networks.described import described
from distmeta.serving.optimizer import read_optimizer
from distmeta.serving.pretrained_optimizer import SHIPPED

COMMAND = "distmeta train mnist_celo --workdir RUN && python -m tools.ship_optimizer RUN"

if __name__ == "__main__":
    network, weights = read_optimizer(sys.argv[1])
    arrays = {name: x.astype(float).round(6).tolist() for name, x in named_arrays(weights).items()}
    parts = {"command": COMMAND, "network": described(network), "weights": arrays}
    Path(str(SHIPPED)).write_text(json.dumps(parts).replace("], ", "],\n") + "\n")
