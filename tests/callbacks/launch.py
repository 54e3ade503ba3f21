import os
import subprocess
import sys
from pathlib import Path

from tests.stores import free_port

ROOT = Path(__file__).parents[2]


def environment(folder, packages=None):
    """`packages` is a folder of further packages."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [ROOT, packages]))),
        "SL_TRACKER_SPOOL": str(folder / "spool"),
        "OMP_NUM_THREADS": "1",
    }


def python(folder, *arguments, packages=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment(folder, packages), capture_output=True, text=True, timeout=500
    )


def torchrun(folder, *arguments, packages=None):
    """Two processes that meet on loopback."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python(
        folder, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments, packages=packages
    )
