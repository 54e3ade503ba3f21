"""How the scripts that run on several ranks end."""

import atexit
import os
import sys

import torch.distributed as dist


def leave_group():
    """End this rank without shutting the interpreter down.

    On a busy machine, one of Gloo's threads may free the last collective's tensor during that shutdown, and
    PyTorch then aborts the process although all its work is done.
    """
    dist.barrier()
    dist.destroy_process_group()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
