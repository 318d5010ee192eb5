"""From nanoGPT's recipe for a CPU to our speedrun preset, one change per row, on two texts.

    python benchmarks/recipe.py

Every row runs gpt_ddp.py on one core, and keeps the changes of the rows above it.
"""

import tempfile
from functools import partial

import measure
from measure import Result

# Each change is listed by the flags that undo it, so that the last row is the preset as it stands.
UNDO = {
    "as few steps as the speedrun": "--max-steps 2000 --warmup-steps 100",
    "vocabulary: 2,048 GPT-2 tokens": "--tokenizer bytes --vocab-size 257 --padded-vocab-size 320",
    "initialisation: wider, own head": "--init-std 0.02 --tie-head",
    "schedule: trapezoid, 4 x the rate": (
        "--lr 1e-3 --min-lr 1e-4 --lr-schedule cosine --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.99"
    ),
    "Muon, and AdamW at 0.045": "--optimizer adamw --lr 4e-3",
    "size: 1 layer of 32, 64 x 16 tokens": (
        "--n-layers 4 --emb-dim 128 --n-heads 4 --seq-len 64 --context-length 64 --stride 64 --global-batch-size 12"
    ),
    "chunked loss": "--no-chunked-loss",
}


def _train(text: str, flags: str, seed: int) -> Result:
    quiet = "--eval-interval 100000 --save-interval 100000 --max-new-tokens 1"
    return measure.ours("gpt_ddp", f"--device cpu --data {measure.corpus(text)} --seed {seed} {quiet} {flags}")


def changes(repeats: int) -> None:
    """training seconds, and held-out bits per byte on Tiny Shakespeare and on Middlemarch"""
    with tempfile.TemporaryDirectory() as folder:
        # A run's config.json spells the preset out. By name, --tokenizer bytes would turn it into speedrun-bytes.
        measure.ours("gpt_ddp", f"--preset speedrun --data {measure.corpus('tinyshakespeare.txt')}", keep=folder)
        for row, name in enumerate(["the plain recipe", *UNDO]):
            flags = " ".join(
                [f"--config {folder}/config.json", *reversed([*UNDO.values()][row:])]
            )  # The last flag wins.
            texts = ["tinyshakespeare.txt", "middlemarch.txt"] if row else ["tinyshakespeare.txt"]  # Row 0 is long.
            first, *_ = results = measure.in_turn(repeats, {t: partial(_train, t, flags) for t in texts}).values()
            scores = "".join(f"{result['val_bpb']:8.3f}" for result in results)
            print(f"  {name:<38}{first['step']:5.0f} steps{first['train_seconds']:8.2f} s{scores}", flush=True)


if __name__ == "__main__":
    measure.main(__doc__, [changes], repeats=1)
