"""How time and memory grow with the data. Needs 1 GB of scratch space, and a disk that allows sparse files.

python benchmarks/scale.py
"""

import json
import tempfile
from pathlib import Path

import measure


def tokenising(_: int) -> None:
    """500 MB against 50 MB. Reach: about 10 x the time, in under 1.5 x the memory"""
    text = Path(measure.corpus("tinyshakespeare.txt")).read_text()
    layouts = {
        "one-file.txt": text,
        "one-line.txt": text.replace("\n", " "),
        "many-records.jsonl": "".join(json.dumps({"text": speech}) + "\n" for speech in text.split("\n\n")),
    }
    for name, unit in layouts.items():
        results = []
        for megabytes in (50, 500):
            with tempfile.TemporaryDirectory() as folder:
                with Path(folder, name).open("w") as file:
                    file.writelines([unit] * round(megabytes * 1e6 / len(unit)))
                results.append(measure.peer("token_store", 2, path=f"{folder}/{name}"))
        small, large = results
        (before, after), (low, high) = ((small[key], large[key]) for key in ("seconds", "peak"))
        print(
            f"  {name:<20}{before:5.1f} s -> {after:5.1f} s ({after / before:.1f} x)"
            f"  {low / 1e6:4.0f} MB -> {high / 1e6:4.0f} MB ({high / low:.2f} x)"
        )


def huge_token_file(_: int) -> None:
    """a whole run of 3 steps on a token file of 10 GB (a sparse one). Reach: seconds, and little memory"""
    with tempfile.NamedTemporaryFile(suffix=".bin") as file:
        file.write(bytes([1, 0, 2, 0, 3, 0]) * 4096)
        file.truncate(10**10)
        for script in ("gpt_ddp", "cbow_ddp", "llama_fsdp"):
            flags = f"--preset laptop --device cpu --tokenizer bytes --data {file.name} --max-steps 3 --eval-tokens 512"
            result = measure.ours(script, flags)
            print(f"  {script:<12}{result['wall']:5.1f} s {result['peak'] / 1e6:5.0f} MB")


if __name__ == "__main__":
    measure.main(__doc__, [tokenising, huge_token_file], repeats=1)
