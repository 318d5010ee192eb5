"""How time and memory grow with the data. Needs 2 GB of scratch space, and a disk that allows sparse files.

python benchmarks/scale.py
"""

import array
import json
import statistics
import sys
import tempfile
from pathlib import Path

import measure

_MEGABYTES = (50, 500)
# It runs in a process of its own: a child's peak memory starts from its parent's.
_WRITE_DATASET = """
import json, pathlib, sys
import pyarrow, pyarrow.parquet

text = pathlib.Path(sys.argv[1]).read_text()
folder = pathlib.Path(sys.argv[2])
pages = [text[start : start + 3000] for start in range(0, len(text), 3000)]  # as long as FineWeb's
copies = round(int(sys.argv[3]) * 1e6 / len(text))
rows = [{"text": page, "id": str(i), "score": 0.5} for i, page in enumerate(pages * copies)]
with open(folder / "train.jsonl", "w") as file:
    file.writelines(json.dumps(row) + "\\n" for row in rows)
table = pyarrow.Table.from_pylist(rows)  # All in one row group, which is the worst case for memory.
pyarrow.parquet.write_table(table, folder / "train.parquet", use_dictionary=False)
"""


def _shakespeare() -> str:
    return measure.corpus("tinyshakespeare.txt")


def tokenising(_: int) -> None:
    """500 MB against 50 MB"""
    text = Path(_shakespeare()).read_text()
    layouts = {
        "one-file.txt": text,
        "one-line.txt": text.replace("\n", " "),
        "many-records.jsonl": "".join(json.dumps({"text": speech}) + "\n" for speech in text.split("\n\n")),
    }
    for name, unit in layouts.items():
        results = []
        for megabytes in _MEGABYTES:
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


def parquet(_: int) -> None:
    """500 MB of text in a Parquet shard like the Hub's, against 50 MB and against the same as JSON Lines"""
    smallest: dict[str, measure.Result] = {}
    for megabytes in _MEGABYTES:
        with tempfile.TemporaryDirectory() as folder:
            measure.execute([sys.executable, "-c", _WRITE_DATASET, _shakespeare(), folder, str(megabytes)])
            kinds = ("jsonl", "parquet")
            results = {kind: measure.peer("token_store", 2, path=f"{folder}/train.{kind}") for kind in kinds}
        for kind, result in results.items():
            first = smallest.setdefault(kind, result)
            seconds = result["seconds"]
            print(
                f"  {kind:<8}{megabytes:4} MB {seconds:6.1f} s ({seconds / first['seconds']:4.1f} x)"
                f"  peak {result['peak'] / 1e6:4.0f} MB ({result['peak'] / first['peak']:.2f} x)"
                f"  {seconds / results['jsonl']['seconds']:.2f} x the time of JSON Lines"
            )


def many_token_files(repeats: int) -> None:
    """a step of llama_fsdp.py on a blend of 2,000 token files, against the same tokens in 20"""
    steps = 100
    flags = f"--preset laptop --device cpu --tokenizer bytes --max-steps {steps} --log-interval 10 --eval-tokens 512"
    ids = array.array("H", list(Path(_shakespeare()).read_bytes()[:1000])) * 2000
    seconds = {}
    for count in (20, 2000):
        with tempfile.TemporaryDirectory() as folder:
            size = len(ids) // count
            for i in range(count):
                Path(folder, f"{i:04d}.bin").write_bytes(ids[i * size : (i + 1) * size])
            results = [measure.ours("llama_fsdp", f"{flags} --input_dir {folder}") for _ in range(repeats)]
        seconds[count] = statistics.median(result["train_seconds"] for result in results) / steps
        print(
            f"  {count:>5,} files {1000 * seconds[count]:6.1f} ms a step ({seconds[count] / seconds[20]:.2f} x)"
            f"  the whole run {statistics.median(result['wall'] for result in results):.1f} s"
        )


def huge_token_file(_: int) -> None:
    """a whole run of 3 steps on a token file of 10 GB (a sparse one)"""
    with tempfile.NamedTemporaryFile(suffix=".bin") as file:
        file.write(bytes([1, 0, 2, 0, 3, 0]) * 4096)
        file.truncate(10**10)
        for script in ("gpt_ddp", "cbow_ddp", "llama_fsdp"):
            flags = f"--preset laptop --device cpu --tokenizer bytes --data {file.name} --max-steps 3 --eval-tokens 512"
            result = measure.ours(script, flags)
            print(f"  {script:<12}{result['wall']:5.1f} s {result['peak'] / 1e6:5.0f} MB")


if __name__ == "__main__":
    measure.main(__doc__, [tokenising, parquet, many_token_files, huge_token_file], repeats=1)
