"""An FSDP2 trunk that leaves its forks on disk, and the separate job that decays one of them.

torchrun --nproc-per-node 2 examples/sharded.py
torchrun --nproc-per-node 2 examples/sharded.py --fork forks/NAME
"""

import argparse
import os

import torch
import torch.distributed as dist
from gpt import CONTEXT, GPT, load_rows
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from sl_tracker.callbacks import ScalingRun, warmup_constant

BATCH = 8  # on each rank

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--budgets", nargs="+", default=["100k", "200k"])
parser.add_argument("--fork", help="a folder in forks/ to decay, in place of training the trunk")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = GPT(width=32, layers=2).to(device)
mesh = init_device_mesh(device, (ranks,))
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = warmup_constant(optimizer, warmup_steps=5)
training, validation = (rows[rank::ranks].to(device) for rows in load_rows())


def train_step(batch):
    model(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()


@torch.no_grad()
def evaluate():
    return {"loss": model(validation), "tokens": len(validation) * CONTEXT}


with ScalingRun(
    model,
    optimizer,
    train_step,
    experiment="sharded",
    evaluate=evaluate,
    tokens_per_step=BATCH * CONTEXT,
    budgets=args.budgets,
    decay_last=True,
    state=[scheduler],
    fork_dir="forks",
    fork=args.fork,
) as run:
    # A decay job starts at the fork's step, and so takes the batches that the trunk took there.
    for batch in training.split(BATCH)[run.steps :]:
        run.step(batch)
        if run.done:
            break

dist.destroy_process_group()
