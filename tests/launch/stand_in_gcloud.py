"""Plays `gcloud compute tpus queued-resources` for one resource with two workers.

A worker is a home folder below $CLOUD, and its commands really run. Two things are replaced:
package installation, which is only recorded, and pod detection, by cluster flags on loopback.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
RESOURCE = CLOUD / "resource.json"
HOMES = [CLOUD / f"worker-{i}" for i in range(2)]

PYTHON3 = f"""#!/bin/bash
[[ $1 == -m && $2 == venv ]] || exec {sys.executable} "$@"
mkdir -p "$3/bin" && cd "$3/bin"
printf '#!/bin/bash\\necho "$PWD: $*" >>"$CLOUD/installs"\\n' | tee pip >uv
cat >python <<'END'
#!/bin/bash
PYTHONPATH=$PWD/../distmeta exec {sys.executable} "$@" --cpu-devices=1 $CLUSTER
END
chmod +x pip uv python
"""


def save(resource):
    (CLOUD / "next.json").write_text(json.dumps(resource))
    (CLOUD / "next.json").replace(RESOURCE)


def destroy_workers():
    for home in HOMES:
        for pid in home.glob("distmeta-jobs/*/pid"):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(pid.read_text()), signal.SIGKILL)
        shutil.rmtree(home, ignore_errors=True)


def ssh(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = f"--coordinator=127.0.0.1:{probe.getsockname()[1]} --num-processes=2"
    for i, home in enumerate(HOMES):
        own = {"HOME": str(home), "CLUSTER": f"{cluster} --process-id={i}"}
        own |= {"PATH": f"{home}/bin:{os.environ['PATH']}", "PYTHON": "python3"}
        subprocess.run(["bash", "-c", command], cwd=home, env=os.environ | own, check=True)


def main():
    with (CLOUD / "calls").open("a") as calls:
        calls.write(json.dumps(sys.argv[4:]) + "\n")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs="+")
    for flag in ("--zone", "--project", "--labels", "--command", "--node", "--worker"):
        parser.add_argument(flag)
    options, _ = parser.parse_known_args()
    verb, *names = options.words[3:]
    if verb == "create":
        assert not RESOURCE.exists()
        if (CLOUD / "refuse-once").exists():
            (CLOUD / "refuse-once").unlink()
            sys.exit("ERROR: (gcloud) RESOURCE_EXHAUSTED")
        labels = dict([options.labels.split("=")])
        states = os.environ.get("STATES", "WAITING_FOR_RESOURCES PROVISIONING ACTIVE").split()
        save({"states": states, "tpu": {"nodeSpec": [{"node": {"labels": labels}}]}})
        for home in HOMES:
            (home / "bin").mkdir(parents=True)
            (home / "bin/python3").write_text(PYTHON3)
            (home / "bin/python3").chmod(0o755)
        return
    if not RESOURCE.exists():
        sys.exit("ERROR: (gcloud) NOT_FOUND: no such resource")
    resource = json.loads(RESOURCE.read_text())
    state, *later = resource["states"]
    if verb == "describe":
        failure = (
            {"failedData": {"error": {"message": "out of quota"}}} if state == "FAILED" else {}
        )
        print(json.dumps({"tpu": resource["tpu"], "state": {"state": state, **failure}}))
        if later:
            save(resource | {"states": later})
    elif verb == "delete":
        destroy_workers()
        RESOURCE.unlink()
    elif verb == "preempt":  # Not a verb of the real one.
        save(resource | {"states": ["SUSPENDING", "SUSPENDED"]})
        destroy_workers()
    elif (state, options.node, options.worker) != ("ACTIVE", "all", "all"):
        sys.exit("ERROR: (gcloud) cannot reach every worker")
    elif verb == "scp":
        for home in HOMES:
            shutil.copy(names[0], home / names[1].partition(":")[2])
    else:
        ssh(options.command)


if __name__ == "__main__":
    main()
