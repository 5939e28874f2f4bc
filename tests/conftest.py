import gc
import logging
import os
import socket
import sys
import time

# Before JAX loads: no accelerator, no cluster, no cloud look-ups. Child processes inherit these.
os.environ["JAX_PLATFORMS"] = os.environ.get("DISTMETA_TEST_PLATFORM", "cpu")
os.environ |= {"NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1"}
# The tests compile much and compute little, and need true float32 on an accelerator too.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
# Without this, a GPU adds in an order that varies, and a resumed run has other bits.
if os.environ["JAX_PLATFORMS"] != "cpu":
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
for name in [name for name in os.environ if name.startswith(("SLURM_", "TPU_", "MEGASCALE_"))]:
    del os.environ[name]

import hypothesis  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

from distmeta import cli  # noqa: E402
from tests import samples  # noqa: E402
from tools.fault_drill import running  # noqa: E402

gc.set_threshold(200_000, 20, 20)  # As the command does: tracing makes millions of objects.
jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for the whole suite, so that a program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["DISTMETA_CACHE"] = str(cache)
    jax.config.update("jax_compilation_cache_dir", str(cache / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def omniglot_path(tmp_path_factory):
    return samples.write_omniglot(tmp_path_factory.mktemp("omniglot"))


@pytest.fixture(scope="session")
def cifar_path(tmp_path_factory):
    return samples.write_cifar(tmp_path_factory.mktemp("cifar"))


@pytest.fixture(scope="session")
def mixture_path(tmp_path_factory):
    return samples.write_cifar(samples.write_omniglot(tmp_path_factory.mktemp("mixture")))


@pytest.fixture(scope="session")
def mini_path(tmp_path_factory):
    return samples.write_mini_imagenet(tmp_path_factory.mktemp("mini"))


@pytest.fixture(scope="session")
def mnist_path(tmp_path_factory):
    return samples.write_mnist(tmp_path_factory.mktemp("mnist"))


@pytest.fixture(scope="session")
def graph_path(tmp_path_factory):
    return samples.write_graph(tmp_path_factory.mktemp("graph"))


@pytest.fixture(scope="session")
def matrix_path(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("matrix") / "matrix.npy"
    np.save(
        path, rng.normal(size=(40, 3)) @ rng.normal(size=(3, 70)) + 0.1 * rng.normal(size=(40, 70))
    )
    return path


@pytest.fixture(scope="session")
def tfds_path(tmp_path_factory):
    return samples.write_tfds(tmp_path_factory.mktemp("tfds"))


@pytest.fixture(scope="session")
def folder_path(tmp_path_factory):
    return samples.write_folder(tmp_path_factory.mktemp("folder"))


@pytest.fixture(scope="session")
def table_path(tmp_path_factory):
    return samples.write_rows(tmp_path_factory.mktemp("table") / "loads.csv", samples.table_rows())


@pytest.fixture(scope="session")
def signal_path(tmp_path_factory):
    x, y = samples.waves(range(1, 9), 10)
    np.savez(path := tmp_path_factory.mktemp("signal") / "waves.npz", x=x, y=y)
    return path


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The address of the objects in the bucket `runs`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    for name, value in {
        "STORAGE_EMULATOR_HOST": address,
        "TENSORSTORE_GCS_HTTP_URL": address,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        # No client may look for real credentials or for a metadata server.
        "FSSPEC_GCS_TOKEN": "anon",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
        "GOOGLE_APPLICATION_CREDENTIALS": os.fspath(tmp_path / "none.json"),
        "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        "GCSFS_NO_TELEMETRY": "1",
    }.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "tests.runtime.emulator", str(port)]
    with running([command], tmp_path / "emulator.log"):
        for _ in range(300):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"{address}/storage/v1/b/runs/o"


@pytest.fixture
def command(capsys):
    """Runs `distmeta ...` in this process, giving its status, standard output and errors."""

    def run(*arguments):
        status = cli.run([str(argument) for argument in arguments])
        log = logging.getLogger("distmeta")  # Its handler must not outlive this test's streams.
        log.handlers, log.propagate = [], True
        return status, *capsys.readouterr()

    return run
