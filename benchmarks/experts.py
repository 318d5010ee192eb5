"""moe_ep.py on one core, beside transformers' Qwen3-MoE at the same size.

python benchmarks/experts.py [laptop] [wide]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import measure

_WARM_UP = 2  # steps that are not timed, on either side


def _train_with_transformers(folder: str, kernel: str) -> dict[str, float]:
    """The model that a run exported, with the run's batch, its balancing weight, clipping and fused AdamW."""
    import torch  # only in the child: see measure.py
    from transformers import AutoConfig, AutoModelForCausalLM

    run = json.loads(Path(folder, "config.json").read_text())
    config = AutoConfig.from_pretrained(Path(folder, "model"), use_cache=False, output_router_logits=True)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=kernel, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=True)
    batches = torch.randint(config.vocab_size, (run["max_steps"], run["global_batch_size"], run["seq_len"]))
    for step, ids in enumerate(batches):
        if step == _WARM_UP:
            began = time.perf_counter()
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
    return {"rate": batches[_WARM_UP:].numel() / (time.perf_counter() - began)}


def _peer(folder: str, kernel: str) -> measure.Result:
    result = measure.execute([sys.executable, __file__, "peer", folder, kernel])
    return result | json.loads(result["out"].splitlines()[-1])


def _compare(repeats: int, flags: str) -> None:
    flags += f" --data {measure.corpus('middlemarch.txt')} --preset laptop --device cpu"
    flags += f" --log-interval {_WARM_UP} --do_eval 0"
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "moe_ep.py": lambda _: measure.ours("moe_ep", flags, keep=folder),
            "transformers, grouped_mm": lambda _: _peer(folder, "grouped_mm"),
            "transformers, eager": lambda _: _peer(folder, "eager"),
        }
        measure.print_rates(measure.in_turn(repeats, contenders))


def laptop(repeats: int) -> None:
    """the laptop preset"""
    _compare(repeats, "--max-steps 30")


def wide(repeats: int) -> None:
    """4 blocks of width 256, with 4 of 32 experts of width 128, on 8 x 128 tokens"""
    shape = "--n-layers 4 --emb-dim 256 --n-experts 32 --experts-per-token 4 --expert-dim 128"
    _compare(repeats, f"{shape} --global-batch-size 8 --seq-len 128 --max-steps 12")


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        print(json.dumps(_train_with_transformers(*sys.argv[2:])))
    else:
        measure.main(__doc__, [laptop, wide])
