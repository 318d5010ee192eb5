"""Train in several layouts, and write down each run's peak of allocated memory beside its settings. Linux only.

    measured.py SCRIPT '{"name": ["flag", ...], ...}'

The first run only warms the libraries up.
"""

import ctypes
import gc
import importlib
import json
import sys
import threading
from pathlib import Path

import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))
from processes import gather_of, set_up  # noqa: E402

import common  # noqa: E402


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = MallocInfo


def allocated():
    info = mallinfo()
    return info.uordblks + info.hblkhd


def watch(seen, over):
    while not over.wait(0.002):
        seen.append(allocated())


def steps(run, batches):
    """Watch the second step, when the optimizer has its averages."""
    global peak
    for batch in plain_steps(run, batches):
        seen = [0]
        over = threading.Event()
        if run.step == 2:
            threading.Thread(target=watch, args=(seen, over)).start()
        try:
            yield batch
        finally:  # The loop leaves its last step by `break`.
            over.set()
            peak = max(peak, *seen)


plain_steps = common.Run.steps
common.Run.steps = steps
script = importlib.import_module(sys.argv[1])
with common.plain_errors():
    set_up(script)
    gather = gather_of(script)
    for name, flags in json.loads(sys.argv[2]).items():
        gc.collect()
        before = allocated()
        peak = 0
        common.say(f"=== {name}")
        script._run_command(script.Config.parse(argv=flags, gather=gather))
        common.say(f"peak bytes: {max(gather(peak - before))}")
dist.destroy_process_group()
