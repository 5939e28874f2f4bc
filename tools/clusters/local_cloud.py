"""Serves the model of the TPU API on loopback, with workers that are folders on this machine.

The real gcloud calls it as the API, and its ssh and scp are sent here too. So is the stand-in.
"""

import contextlib
import http.server
import json
import re
import socket
import sys
import threading
import urllib.parse
import uuid
from collections.abc import Iterator
from pathlib import Path

from launch.tpu.gcloud import Answer
from tools.clusters import stand_in
from tools.clusters.local_worker import UV, LocalWorker
from tools.clusters.tpu_service import STATUSES, Refusal, Service

_CLIENT = """#!{python} -IS
import http.client, json, os, sys
call = [os.path.basename(sys.argv[0]), sys.argv[1:], "SSH_AUTH_SOCK" in os.environ]
server = http.client.HTTPConnection("127.0.0.1", {port})
server.request("POST", "/program", json.dumps(call))
status, output, errors = json.load(server.getresponse())
sys.stdout.write(output), sys.stderr.write(errors), sys.exit(status)
"""


@contextlib.contextmanager
def local_cloud(folder: Path, programs: list[str]) -> Iterator[tuple[Service, str]]:
    """The service and its address. `folder/bin` gets uv and these programs, for the PATH."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"

    def boot(script: str, index: int, count: int) -> LocalWorker:
        flags = f"{coordinator} --num-processes={count} --process-id={index}"
        return LocalWorker(folder / f"worker-{index}-{uuid.uuid4().hex[:6]}", script, flags)

    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.service = service = Service(boot)
        server.service_actions = service.tick
        client = _CLIENT.format(python=sys.executable, port=server.server_port)
        (folder / "bin").mkdir(parents=True, exist_ok=True)
        for name, text in (dict.fromkeys(programs, client) | {"uv": UV}).items():
            (folder / "bin" / name).write_text(text)
            (folder / "bin" / name).chmod(0o755)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield service, f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
            service.clear()


class _Handler(http.server.BaseHTTPRequestHandler):
    def respond(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        service, code = self.server.service, 200
        try:
            is_program = self.path == "/program"
            reply = _program(service, *body) if is_program else self.api(service, body)
        except Refusal as refusal:
            code = 400 if refusal.code == 412 else refusal.code
            reply = {"code": code, "message": refusal.message, "status": STATUSES[refusal.code]}
            reply = {"error": reply}
        with contextlib.suppress(ConnectionError):  # A worker that deletes its pod is gone by now.
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = respond

    def api(self, service: Service, body: dict) -> dict:
        url = urllib.parse.urlsplit(self.path)
        if url.path.startswith("/compute"):  # gcloud looks in the project for ssh keys.
            return {"name": "project", "commonInstanceMetadata": {}}
        pattern = r"/\w+/(projects/[^/]+/locations/[^/]+)/(\w+)/?([^:]*)"
        parent, kind, name = re.match(pattern, url.path).groups()
        match self.command, kind:
            case "POST", "queuedResources":
                name = urllib.parse.parse_qs(url.query)["queuedResourceId"][0]
                service.create(parent, name, body)
            case "GET", "queuedResources":
                return service.describe(name)
            case "DELETE", "queuedResources":
                service.delete(name)
            case "GET", "nodes" if not name:
                return {"nodes": service.nodes()}
            case "GET", "nodes":
                return service.node(name)
            case "POST", "nodes":  # Host keys.
                return {"guestAttributes": []}
        # Operations are done at once. gcloud fetches the node after one that adds its key.
        node = {"name": f"{parent}/nodes/{name}"}
        return {"name": f"{parent}/operations/{name}", "done": True, "response": node}

    def log_message(self, *_: object) -> None:
        pass


def _program(service: Service, program: str, words: list[str], has_agent: bool) -> Answer:
    if program == "gcloud":
        return stand_in.gcloud(service, words, has_agent)
    place = next(word for word in words if "@127." in word)
    address, _, target = place.partition("@")[2].partition(":")
    if not service.workers:
        return Answer(255, "", "ssh: connect to host: Connection timed out\n")
    worker = stand_in.worker_at(service, address)
    if program == "scp":
        return worker.receive(words[-2], target)
    return worker.run(" ".join(words[words.index("--") + 1 :]))
