"""Kill each trainer with SIGKILL at random moments, run it again, and compare the final weights.

    python benchmarks/kills.py gpt_ddp --repeats 10

Each trial is a new run on two ranks with an empty cache. A random rank dies, or all do with their launcher.
Moments are spread from the start of tokenising to the last checkpoint, and every other step saves one.
"""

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

_MODEL = (
    "--tokenizer bytes --emb-dim 32 --n-layers 1 --seq-len 16 --drop-rate 0.1 --max-new-tokens 1 --global-batch-size 8"
)


def _weights(folder: Path) -> list[bytes]:
    if not (folder / "model.pth").exists():
        return [(folder / "model" / "model.safetensors").read_bytes()]
    with zipfile.ZipFile(folder / "model.pth") as archive:  # torch.save keeps each tensor's bytes in an entry
        return [archive.read(name) for name in sorted(archive.namelist()) if "/data" in name]


def _trials(script: str, model: str) -> Callable[[int], None]:
    def benchmark(trials: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            cache, out = Path(scratch, "cache"), Path(scratch, "run")
            flags = f"--preset laptop --device cpu {model} --max-steps 20 --save-interval 2 --eval-tokens 64"
            command = [*measure.launch(script, 2), *flags.split(), "--data", measure.corpus("middlemarch.txt")]
            command += ["--cache-dir", str(cache), "--out-dir", str(out)]

            def start() -> subprocess.Popen[bytes]:
                for folder in (cache, out):
                    shutil.rmtree(folder, ignore_errors=True)
                process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                while not cache.exists() and process.poll() is None:
                    time.sleep(0.002)
                return process

            unbroken, began = start(), time.time()
            if unbroken.wait():
                sys.exit(f"error: {' '.join(command)} failed")
            expected, duration = _weights(out), (out / "checkpoints" / "step_00000020.pt").stat().st_mtime - began
            choose, same, steps = random.Random(script), 0, []
            for trial in range(trials):
                process = start()
                everyone = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
                ranks = [p for p in everyone[1:] if not p.children() and "--preset" in p.cmdline()]
                time.sleep((trial + choose.random()) / trials * duration)
                for victim in [choose.choice(ranks)] if trial % 2 else everyone:
                    with suppress(psutil.NoSuchProcess):
                        victim.kill()
                if not process.wait(timeout=30):
                    sys.exit("error: the run ended before it could be killed")
                steps.append(max((int(path.stem[5:]) for path in out.glob("checkpoints/step_*.pt")), default=0))
                measure.execute(command)
                same += _weights(out) == expected
        print(f"  identical weights in {same} of {trials} trials; they resumed from steps {steps}")
        if same < trials:
            sys.exit(1)

    benchmark.__name__, benchmark.__doc__ = script, "two ranks, 20 steps"
    return benchmark


if __name__ == "__main__":
    models = dict.fromkeys(("gpt_ddp", "gpt_horovod", "llama_fsdp"), _MODEL) | {"cbow_ddp": "--emb-dim 16"}
    measure.main(__doc__, [_trials(script, model) for script, model in models.items()], repeats=10)
