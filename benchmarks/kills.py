"""Kill each trainer with SIGKILL at random moments, run it again, and compare the final weights.

    python benchmarks/kills.py gpt_ddp --repeats 10

Each trial is a new run on two ranks with an empty cache. A random rank dies, or all do with their launcher.
Start-up would take most of any moments drawn by the clock alone, so a run is cut into ten stretches: tokenising,
set-up, seven pairs of steps that each end in a save, and the final files. Each gets a kill at a random moment.
"""

import itertools
import random
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import measure
import psutil

_STEPS = 16
_STRETCHES = 2 + _STEPS // 2
_GPT = "--tokenizer bytes --emb-dim 64 --n-layers 2 --seq-len 32 --drop-rate 0.1 --max-new-tokens 1"
_MODELS = {"gpt_ddp": _GPT, "gpt_horovod": _GPT, "cbow_ddp": "", "llama_fsdp": _GPT, "moe_ep": _GPT}


class _Trainer:
    """One command, which can be started afresh, watched, killed and run again."""

    def __init__(self, script: str, scratch: str) -> None:
        self.cache, self.out = Path(scratch, "cache"), Path(scratch, "run")
        flags = f"--preset laptop --device cpu {_MODELS[script]} --max-steps {_STEPS} --save-interval 2"
        self.command = [*measure.launch(script, 2), *flags.split(), "--data", measure.corpus("middlemarch.txt")]
        self.command += ["--eval-tokens", "64", "--cache-dir", str(self.cache), "--out-dir", str(self.out)]

    def start_afresh(self) -> None:
        for folder in (self.cache, self.out):
            shutil.rmtree(folder, ignore_errors=True)
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def saved_step(self) -> int:
        return max((int(path.stem[5:]) for path in self.out.glob("checkpoints/step_*.pt")), default=0)

    def stretch(self) -> int:
        """The one that the run is in, from -1 before the first to _STRETCHES after the last."""
        done = self.cache.exists() + any(self.cache.glob("tokens/*.json")) + (self.out / "summary.json").exists()
        return done + self.saved_step() // 2 - 1

    def wait_for(self, stretch: int) -> float:
        while self.stretch() < stretch:
            if self.process.poll():
                sys.exit(f"error: {' '.join(self.command)} failed")
            time.sleep(0.002)
        return time.monotonic()

    def kill(self, stretch: int, delay: float, victim: int | None) -> bool:
        """Kill one of the ranks, or with None everything. False if the run ended first."""
        self.wait_for(0)
        everyone = [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]
        ranks = [p for p in everyone[1:] if not p.children() and "--preset" in p.cmdline()]
        self.wait_for(stretch)
        time.sleep(delay)
        for process in everyone if victim is None else [ranks[victim]]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return self.process.wait(timeout=30) != 0

    def weights(self) -> list[bytes]:
        if not (self.out / "model.pth").exists():
            return [(self.out / "model" / "model.safetensors").read_bytes()]
        with zipfile.ZipFile(self.out / "model.pth") as archive:  # torch.save keeps each tensor's bytes in an entry
            return [archive.read(name) for name in sorted(archive.namelist()) if "/data" in name]


def _trials(script: str) -> Callable[[int], None]:
    def benchmark(trials: int) -> None:
        choose, same, steps, mid_write = random.Random(script), 0, [], 0
        with tempfile.TemporaryDirectory() as scratch:
            trainer = _Trainer(script, scratch)
            trainer.start_afresh()
            lengths = [b - a for a, b in itertools.pairwise(map(trainer.wait_for, range(_STRETCHES + 1)))]
            trainer.process.wait()
            expected = trainer.weights()
            for stretch in itertools.islice(itertools.cycle(range(_STRETCHES)), trials):
                killed = False
                while not killed:
                    trainer.start_afresh()
                    killed = trainer.kill(stretch, choose.uniform(0, lengths[stretch]), choose.choice([0, 1, None]))
                steps.append(trainer.saved_step())
                mid_write += any(Path(scratch).rglob("*.partial"))
                measure.execute(trainer.command)
                same += trainer.weights() == expected
        print(f"  identical weights in {same} of {trials} trials; {mid_write} kills left a file half written")
        print(f"  they resumed from steps {steps}")
        if same < trials:
            sys.exit(1)

    benchmark.__name__, benchmark.__doc__ = script, f"two ranks, {_STEPS} steps"
    return benchmark


if __name__ == "__main__":
    measure.main(__doc__, [*map(_trials, _MODELS)], repeats=10)
