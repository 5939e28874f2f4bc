import subprocess
import sys

import psutil
import pytest

from tests import samples
from tests.launch.conftest import ROOT
from tools.fault_drill import running, wait_for

pytestmark = pytest.mark.slow

LOCAL = [sys.executable, ROOT / "launch/local.py"]


def test_by_default_it_trains_the_sinusoid_and_plots_it(tmp_path):
    output = subprocess.check_output([*LOCAL, "-p", "STEPS=3000"], cwd=tmp_path, text=True)
    assert "runs/sinusoid_maml/adaptation.png" in output
    before, after, *_ = samples.result_of(tmp_path / "runs/sinusoid_maml")["by_inner_step"]["mse"]
    assert after["mean"] < before["mean"] / 2


def test_hosts_stop_together_and_none_is_left_behind(tmp_path):
    command, log = [*LOCAL, "--hosts", "2", "--workdir", tmp_path / "run"], tmp_path / "log"
    for strike, status in (
        (lambda launcher, hosts: launcher.terminate(), 42),
        (lambda _, hosts: hosts[1].kill(), 1),
    ):
        log.write_text("")
        with running([[*command, "-p", "STEPS=10000000"]], log) as (launcher,):
            wait_for(lambda: "meta-parameters on" in log.read_text(), [launcher])
            hosts = psutil.Process(launcher.pid).children()
            strike(launcher, hosts)
            assert launcher.wait(120) == status
        assert [host.is_running() for host in hosts] == [False, False]
