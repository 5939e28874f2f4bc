"""Gives a drill a network of its own, so that no real service can be reached by mistake."""

import os
import shutil
import socket
import subprocess
import sys


def install(packages: dict[str, str]) -> None:
    """Debian's package for each program that is missing."""
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        subprocess.run(["apt-get", "update", "--quiet"], check=True)
        options = ["--yes", "--quiet", "--no-install-recommends"]
        subprocess.run(["apt-get", "install", *options, *missing], check=True)


def keep_to_loopback() -> None:
    """Starts this program again in new namespaces, whose processes all end with it."""
    if os.getpid() != 1:
        spaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *spaces, sys.executable, *sys.orig_argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # With no address but 127.0.0.1, a look-up that asks for a configured one finds no localhost.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    socket.sethostname("localhost")
    os.environ["NO_GCE_CHECK"] = "true"
