"""The lease that stands in for a lock on an object store. It needs only reads and writes."""

import pytest
from etils import epath

from distmeta import InputError
from distmeta.storage import lock


@pytest.fixture
def lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.3)
    return epath.Path(tmp_path / ".lock")


def test_a_live_holder_keeps_others_out(lease):
    with lock._leased(lease), pytest.raises(InputError, match="Another job"), lock._leased(lease):
        pass
    assert not lease.exists()


def test_a_dead_holder_does_not(lease):
    lease.write_text("somebody who has died")
    with lock._leased(lease):
        assert "died" not in lease.read_text()
