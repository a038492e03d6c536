"""One rank of test_distributed.py: `python -m tests.stacks.ranks FOLDER BACKEND SELECTION ...`.

A selection is a file of this folder, for all its `CASES`; `file:quick` for those that its `QUICK` names; `file:rest`
for the others; or `file:the name of one case`. A case runs stock and then patched, and its fault is written down.
"""

import importlib
import json
import os
import sys
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.stacks.ranks.common import FOLDER


def selected(selection):
    file, _, name = selection.partition(":")
    module = importlib.import_module(f"tests.stacks.ranks.{file}")
    if name in ("quick", "rest"):
        return {each: case for each, case in module.CASES.items() if (each in module.QUICK) == (name == "quick")}
    return {name: module.CASES[name]} if name else module.CASES


rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
cases = [pair for selection in sys.argv[3:] for pair in selected(selection).items()]
torch.set_num_threads(1)
meeting = {"init_method": f"file://{FOLDER}/store", "timeout": timedelta(seconds=120)}
dist.init_process_group(sys.argv[2], rank=rank, world_size=size, **meeting)
faults = {}
for name, case in cases:
    start = time.process_time()
    try:
        case()
        faults[name] = None
    except Exception:
        faults[name] = traceback.format_exc()
    print(f"rank {rank}, {name}: {time.process_time() - start:.1f} s", flush=True)
    (FOLDER / f"rank{rank}.json").write_text(json.dumps(faults))
dist.destroy_process_group()
