import os
import shutil
import subprocess
import sys
from pathlib import Path

import ctrdist

PACKAGE = Path(ctrdist.__file__).parent
SCRIPT = """
import numpy as np
from ctrdist.features import hashing, kernels, numeric
from ctrdist.formats import lines
print(hashing.__file__, hashing.hashed_ids(np.array([0, 5]), 2))
"""


def test_kernels_run_where_numba_can_write_no_cache(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "ctrdist", ignore=lambda *_: ["__pycache__"])
    for folder in ("features", "formats"):  # a file in the folder's place stops root too
        (copy / folder / "__pycache__").touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    environment |= {"HOME": os.devnull, "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == f"{copy}/features/hashing.py [0 1]\n", done.stderr


def test_no_kernel_asks_numba_for_a_cache_by_itself():
    asking = [path.name for path in PACKAGE.rglob("*.py") if "cache=True" in path.read_text()]
    assert asking == ["compiled.py"]
