"""gcp-storage-emulator on a loopback port, with the one header that TensorStore misses in it."""

import contextlib
import sys
import threading

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

stock_download = objects.download


def download(request, response, storage, *args, **kwargs):
    stock_download(request, response, storage, *args, **kwargs)
    with contextlib.suppress(NotFound):
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = str(found["generation"])


if __name__ == "__main__":
    objects.download = download
    from gcp_storage_emulator.server import create_server

    create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="runs").start()
    threading.Event().wait()
