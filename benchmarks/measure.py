"""Run our scripts and their peers as whole processes, and compare them. Linux only.

This file doesn't import torch: a child's peak memory would start from its parent's.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Result = dict[str, Any]
deadline = 0.0  # If it is set, no command runs past it.


def corpus(name: str) -> str:
    path = Path(os.environ.get("CORPUS_DIR", "corpora"), name)
    if not path.exists():
        sys.exit(f"error: {path} is missing. Set CORPUS_DIR to the folder of corpora (docs/contributing.md).")
    return str(path.resolve())


def processor() -> str:
    return re.findall("model name.*: (.*)|$", Path("/proc/cpuinfo").read_text())[0] or "an unnamed processor"


def execute(command: list[str], threads: int | None = 1) -> Result:
    """Returns the output, the seconds from launch to exit, and the peak memory of the largest process."""
    env = os.environ | ({"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)} if threads else {})
    if deadline:
        command = ["timeout", "--verbose", "--signal=KILL", f"{max(deadline - time.time(), 1):.0f}", *command]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.time()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=out, stderr=err, env=env, cwd=ROOT).pid, 0)
        wall = time.time() - began
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"error: {shlex.join(command)} failed:\n{out.read()[-6000:]}{err.read()[-3000:]}")
        return {"out": out.read(), "began": began, "wall": wall, "peak": usage.ru_maxrss * 1024}


def launch(script: str, ranks: int = 1, controller: str = "--gloo") -> list[str]:
    path = str(ROOT / f"{script}.py")
    if script == "gpt_horovod":
        return [str(Path(sys.executable).with_name("horovodrun")), controller, "-np", str(ranks), sys.executable, path]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", str(ranks)]
    return [sys.executable, *(torchrun if ranks > 1 else []), path]


def ours(
    script: str, flags: str, ranks: int = 1, threads: int = 1, keep: str = "", controller: str = "--gloo"
) -> Result:
    """Train, and return summary.json with `rows` (the metrics) and `rate` (tokens/s after the first logged step)."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(keep or scratch)
        more = ["--out-dir", str(out), "--overwrite", "--threads", str(threads)]
        result = execute([*launch(script, ranks, controller), *shlex.split(flags), *more], threads)
        result |= json.loads((out / "summary.json").read_text())
        result["rows"] = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    trained = [row for row in result["rows"] if "train_loss" in row]
    first, last = trained[0], trained[-1]
    if first["step"] < last["step"]:
        result["rate"] = (last["tokens_seen"] - first["tokens_seen"]) / (last["train_seconds"] - first["train_seconds"])
    return result


def peer(name: str, threads: int = 1, **arguments: Any) -> Result:
    result = execute([sys.executable, str(ROOT / "benchmarks" / "peers.py"), name, json.dumps(arguments)], threads)
    return result | json.loads(result["out"].splitlines()[-1])


def in_turn(repeats: int, contenders: dict[str, Callable[[int], Result]]) -> dict[str, Result]:
    """Run each contender once per round, so that a slow spell hits them alike. Returns the medians, and `all`."""
    rounds = [{name: run(seed) for name, run in contenders.items()} for seed in range(1, repeats + 1)]
    medians = {}
    for name in contenders:
        results = [one[name] for one in rounds]
        numbers = [key for key, value in results[0].items() if isinstance(value, int | float)]
        medians[name] = {key: statistics.median(result[key] for result in results) for key in numbers} | {
            "all": results
        }
    return medians


def print_rates(results: dict[str, Result]) -> None:
    """The first contender is ours."""
    first = next(iter(results.values()))
    for name, result in results.items():
        line = f"  {name:<26}{result['rate']:>10,.0f} tokens/s {result['peak'] / 1e6:>7,.0f} MB"
        if result is not first:
            line += f"   ours: {first['rate'] / result['rate']:.2f} x the speed"
            line += f", {first['peak'] / result['peak']:.2f} x the memory"
        print(line)


def main(doc: str | None, benchmarks: list[Callable[[int], None]], repeats: int = 3) -> None:
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(by_name)} (else all)")
    parser.add_argument("--repeats", type=int, default=repeats)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(by_name):
        parser.error(f"there is no benchmark {unknown.pop()}")
    for name in arguments.names or by_name:
        print(f"{name}: {by_name[name].__doc__}", flush=True)
        by_name[name](arguments.repeats)
        print(flush=True)
