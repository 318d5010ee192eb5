"""The CUDA paths, against the CPU's."""

import json

import pytest
import torch
from helpers import SCRIPTS, TORCHRUN_SCRIPTS, assert_same_losses, finish, run, start, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("flags", ["--dtype float32 --no-compile", "--dtype float16 --no-compile", "--compile"])
def test_a_gpu_trains_and_resumes_like_a_cpu(script, flags, corpus, tmp_path):
    run(script, *tiny(script, corpus, tmp_path / "cpu"))
    on_gpu = tiny(script, corpus, tmp_path / "gpu", "--device", "cuda", *flags.split())
    finish(start(script, [*on_gpu, "--stop-after", 7]))
    finish(start(script, on_gpu))
    assert_same_losses(tmp_path / "cpu", tmp_path / "gpu", tolerance=0.05)
    scores = finish(start(script, ["eval", "--out-dir", tmp_path / "gpu", "--data", corpus, "--device", "cpu"]))
    assert json.loads(scores.out)["tokens"] > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are fewer than two CUDA GPUs")
@pytest.mark.parametrize("script", TORCHRUN_SCRIPTS)
def test_two_gpus_train_like_one(script, corpus, tmp_path):
    flags = "--device cuda --dtype float32 --no-compile".split()
    for ranks in (1, 2):
        finish(start(script, tiny(script, corpus, tmp_path / str(ranks), *flags), ranks))
    assert_same_losses(tmp_path / "1", tmp_path / "2", tolerance=0.01)  # TF32 rounds coarsely
