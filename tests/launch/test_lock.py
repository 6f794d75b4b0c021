import subprocess
import sys

import pytest

from ctrdist.errors import JobError
from ctrdist.launch import lease, lock

HOLDER = """
import sys
from ctrdist.launch import lease, lock
lease.LEASE_SECONDS = 4
with lock.locked(sys.argv[1], print):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_live_run_is_refused_and_a_crashed_one_is_not(request, tmp_path, monkeypatch, store):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 4)
    run_dir = request.getfixturevalue("s3") if store == "s3" else str(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, run_dir], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        refused = pytest.raises(JobError, match=f"in use by process {holder.pid}")
        with refused, lock.locked(run_dir, print):
            pass
        holder.kill()
    with lock.locked(run_dir, print):
        pass
