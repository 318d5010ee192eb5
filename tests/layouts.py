"""Run llama_fsdp.py's own training in several layouts, one after another, in one launch.

    layouts.py '{"name": ["flag", ...], ...}'

Each run also leaves gradients.pt: the whole gradients of its first step, before clipping.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))
import common  # noqa: E402
import llama_fsdp as script  # noqa: E402

clip_and_step = script.clip_and_step


def keep_gradients(model, optimizer, lr, loss_scale, cfg, mesh):
    path = Path(cfg.out_dir, "gradients.pt")
    if not any(optimizer.state.values()):
        mine = {name: script.whole(p.grad).cpu() / loss_scale for name, p in script._weights_by_name(model).items()}
        everyones = script.from_all_ranks(mine)
        if dist.get_rank() == 0:
            torch.save(everyones, path)
    return clip_and_step(model, optimizer, lr, loss_scale, cfg, mesh)


script.clip_and_step = keep_gradients
with common.plain_errors():
    script.distributed_setup()
    for name, flags in json.loads(sys.argv[1]).items():
        common.say(f"=== {name}")
        script._run_command(script.Config.parse(argv=flags, gather=script.from_all_ranks))
        dist.barrier()
dist.destroy_process_group()
