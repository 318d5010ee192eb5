"""Two ranks on two cores against one rank on one, beside two independent processes, which are the ceiling.

    python benchmarks/scaling.py
    python benchmarks/scaling.py stage3 pipeline --repeats 5

Each round runs a row's three launches in turn. The figures are medians of the rounds' own ratios.
"""

import json
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import measure
from measure import corpus

_QUIET = "--device cpu --eval-interval 100000 --save-interval 100000 --eval-tokens 1"
_LARGER = "--preset laptop --emb-dim 256 --n-layers 4 --seq-len 128 --global-batch-size 32"


def _flags(flags: str, steps: int, data: str = "") -> str:
    return f"{_QUIET} --data {data or corpus('middlemarch.txt')} --max-steps {steps} --log-interval 2 {flags}"


def _compare(repeats: int, script: str, flags: str, layout: str = "") -> None:
    rates = []
    two_ranks = []
    ceilings = []
    for _ in range(repeats):
        one = measure.ours(script, flags)["rate"]
        two = measure.ours(script, f"{flags} {layout}", ranks=2)["rate"]
        with ThreadPoolExecutor() as pool:
            independent = sum(result["rate"] for result in pool.map(measure.ours, [script] * 2, [flags] * 2))
        rates.append(one)
        two_ranks.append(two / one)
        ceilings.append(independent / one)
    rounds = ", ".join(f"{ratio:.2f}" for ratio in two_ranks)
    print(f"  1 rank {statistics.median(rates):,.0f} tokens/s")
    print(f"  2 ranks {statistics.median(two_ranks):.2f} x ({rounds}); 2 processes {statistics.median(ceilings):.2f} x")


def gpt(repeats: int) -> None:
    """gpt_ddp.py's laptop preset"""
    _compare(repeats, "gpt_ddp", _flags("--preset laptop", steps=24))


def llama(repeats: int) -> None:
    """llama_fsdp.py's default on a CPU"""
    _compare(repeats, "llama_fsdp", _flags("", steps=30))


def stage3(repeats: int) -> None:
    """a Llama of 4 layers of 256, at 32 x 128 tokens"""
    _compare(repeats, "llama_fsdp", _flags(_LARGER, steps=6), "--sharding stage3")


def pipeline(repeats: int) -> None:
    """the same in 2 stages, with 8 micro-batches"""
    _compare(repeats, "llama_fsdp", _flags(_LARGER, steps=6), "--pipeline_parallel_degree 2 --batch-size 4")


def tensor(repeats: int) -> None:
    """the same under TP 2"""
    _compare(repeats, "llama_fsdp", _flags(_LARGER, steps=6), "--tensor_parallel_degree 2")


def beside_transformers(repeats: int) -> None:
    """the same on 2 ranks under stage3, beside transformers' Llama under plain FSDP2"""
    ratios = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            ours = measure.ours("llama_fsdp", _flags(f"{_LARGER} --sharding stage3", steps=6), ranks=2, keep=folder)
            arguments = json.dumps(dict(folder=f"{folder}/model", batch=16, seq_len=128, steps=6))
            out = measure.execute([*measure.launch("benchmarks/peers", 2), "transformers_under_fsdp", arguments])["out"]
        ratios.append(ours["rate"] / json.loads(out.splitlines()[-1])["rate"])
    print(f"  ours {statistics.median(ratios):.2f} x its speed ({', '.join(f'{ratio:.2f}' for ratio in ratios)})")


def experts(repeats: int) -> None:
    """moe_ep.py's laptop preset under EP 2. The whole run, as the experts' loads change along it"""
    _compare(repeats, "moe_ep", _flags("--preset laptop", steps=400), "--expert_parallel_degree 2")


def wide_experts(repeats: int) -> None:
    """4 layers of 256 with 2 of 8 experts of 256, at 32 x 128 tokens, under EP 2"""
    _compare(repeats, "moe_ep", _flags(f"{_LARGER} --expert-dim 256", steps=8), "--expert_parallel_degree 2")


def ring(repeats: int) -> None:
    """a Llama of 4 layers of 256 on one window of 4,096 tokens, under ring attention"""
    flags = _flags(f"{_LARGER} --seq-len 4096 --global-batch-size 1", steps=4)
    _compare(repeats, "llama_fsdp", flags, "--context_parallel_degree 2")


def _cbow(repeats: int, preset: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        measure.execute(["tar", "xf", corpus("novels.tar.xz"), "-C", folder])
        _compare(repeats, "cbow_ddp", _flags(f"--preset {preset}", steps, data=f"{folder}/novels"))


def cbow(repeats: int) -> None:
    """cbow_ddp.py's word2vec preset, on 60 novels"""
    _cbow(repeats, "word2vec", steps=60)


def cbow_large_batch(repeats: int) -> None:
    """its large-batch preset"""
    _cbow(repeats, "large-batch", steps=20)


if __name__ == "__main__":
    print(measure.processor())
    rows: list[Callable[[int], None]] = [gpt, llama, stage3, pipeline, tensor, beside_transformers]
    rows += [experts, wide_experts, ring, cbow, cbow_large_batch]
    measure.main(__doc__, rows)
