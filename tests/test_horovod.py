"""What is particular to gpt_horovod.py. The promises' tests run it too."""

import json
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    assert_identical_weights,
    assert_same_losses,
    finish,
    metrics,
    needs_horovod,
    refused,
    run,
    settings,
    start,
    summary,
    the_error,
    tiny,
)

import common
import gpt_horovod

pytestmark = needs_horovod
slow = pytest.mark.slow


def train(data, out, *flags, **options):
    return run("gpt_horovod", *tiny("gpt_horovod", data, out, *flags), **options)


def test_two_workers_under_mpi_follow_a_plain_pytorch_loop(corpus, tmp_path):
    flags = "--batch-size 2 --grad-clip 0.1 --adam-epsilon 1e-3 --lr-schedule constant --warmup-steps 0".split()
    train(corpus, tmp_path, *flags, ranks=2, launcher=["--mpi"])
    cfg = settings("--config", tmp_path / "config.json", script="gpt_horovod")
    torch.manual_seed(cfg.seed)
    model = gpt_horovod.GPTModel(cfg)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, cfg.lr, (0.9, 0.95), 1e-3)
    ids = torch.tensor([*corpus.read_bytes(), 256])
    windows, losses = ids[: int(0.9 * len(ids))].unfold(0, 17, 16), []
    for step in range(20):
        batch = windows[[i for i in common.global_batch(step, len(windows), 10, cfg.seed) if i >= 0]]
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        losses.append(loss.item())
    assert [loss for _, loss in metrics(tmp_path)] == pytest.approx(losses, abs=1e-4)


@slow
def test_all_workers_hold_the_same_weights_after_a_resume(corpus, tmp_path):
    train(corpus, tmp_path / "run", "--stop-after", 7)
    program = tmp_path / "gpt_horovod_keeping_every_workers_weights"
    program.with_suffix(".py").write_text(f"""if True:
        import sys, torch
        sys.path.insert(0, {str(ROOT)!r})
        import gpt_horovod as script
        script.horovod_setup()
        cfg = script.Config.parse()
        device = script.common.pick_device(cfg, 0, 1)
        model, tokenizer = script.build_model(cfg)
        script.train(model, tokenizer, cfg, device)
        torch.save(model.state_dict(), f"{tmp_path}/{{script.hvd.rank()}}.pth")
        script.hvd.barrier()
    """)
    finish(start(program, tiny("gpt_horovod", corpus, tmp_path / "run"), ranks=3))
    for rank in (1, 2):
        torch.testing.assert_close(torch.load(tmp_path / "0.pth"), torch.load(tmp_path / f"{rank}.pth"), rtol=0, atol=0)


@slow
def test_fp16_allreduce_stays_close_to_the_plain_run(corpus, tmp_path):
    train(corpus, tmp_path / "plain", "--no-cuda")
    assert "depends on the number" in train(corpus, tmp_path / "half", "--fp16-allreduce", ranks=2).err
    assert_same_losses(tmp_path / "plain", tmp_path / "half", tolerance=0.01)
    assert metrics(tmp_path / "plain") != metrics(tmp_path / "half")


@slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_adasum_learns(ranks, corpus, tmp_path):
    assert (
        "no clipping" in train(corpus, tmp_path, "--use-adasum", "--batch-size", 2, ranks=ranks, launcher=["--mpi"]).err
    )
    assert summary(tmp_path)["val_loss"] < metrics(tmp_path)[0][1] - 1


@slow
def test_adasum_resumes_exactly_and_only_on_the_same_size(corpus, tmp_path):
    two = dict(ranks=2, launcher=["--mpi"])
    train(corpus, tmp_path / "whole", "--use-adasum", **two)
    train(corpus, tmp_path / "parts", "--use-adasum", "--stop-after", 7, **two)
    assert "number of workers" in the_error(train(corpus, tmp_path / "parts", "--use-adasum", check=False))
    train(corpus, tmp_path / "parts", "--use-adasum", **two)
    assert_identical_weights(tmp_path / "whole", tmp_path / "parts")


@slow
@pytest.mark.parametrize(("ranks", "launcher", "expected"), [(2, "--gloo", "needs MPI"), (3, "--mpi", "-np 2")])
def test_adasum_is_refused_where_it_cannot_work(ranks, launcher, expected, corpus, tmp_path):
    flags = tiny("gpt_horovod", corpus, tmp_path, "--use-adasum")
    assert expected in refused("gpt_horovod", *flags, ranks=ranks, launcher=[launcher])


@slow
def test_scale_lr_grows_the_batch_and_the_rate(corpus, tmp_path):
    train(corpus, tmp_path, "--scale-lr", "--batch-size", 3, "--lr", 0.001, ranks=2)
    assert metrics(tmp_path, "tokens_seen")[0] == (1, 2 * 3 * 16)
    assert metrics(tmp_path, "lr")[1] == (2, pytest.approx(0.002))


def test_the_synthetic_data_and_its_floor_at_the_base_sizes():
    training, test, floor = gpt_horovod.synthetic_data(settings("--preset", "base", script="gpt_horovod"))
    inputs, targets = test[np.arange(1000)]
    assert (len(training), len(test), floor) == (5000, 1000, pytest.approx(7.58, abs=0.005))
    assert (inputs[:, :3] == torch.tensor([1, 2, 3])).all() and (inputs[:, 10::10] == 100).all()
    assert len(targets[:, 3].unique()) > 800


@slow
def test_the_synthetic_loss_is_per_token_and_stays_above_its_floor(tmp_path):
    flags = (
        "--vocab-size 128 --global-batch-size 100 --max-steps 150 --eval-interval 1000 --lr 0.02 --test-batch-size 99"
    )
    out = train("synthetic", tmp_path, *flags.split(), ranks=2).out
    floor, losses = math.log(128) * 12 / 15, metrics(tmp_path, "val_loss")
    assert [step for step, _ in losses] == [50, 100, 150] and all(floor < loss for _, loss in losses)
    assert losses[-1][1] < floor + 0.1 and f"{floor:.4f}" in out and len(re.findall(r"sample: \[1, 2, 3, ", out)) == 3
    assert json.loads(run("gpt_horovod", "sample", "--out-dir", tmp_path, "--top-k", 1).out)[10] == 100


def test_without_horovod_only_training_is_refused(corpus, tmp_path):
    train(corpus, tmp_path / "run")
    (tmp_path / "horovod.py").write_text("raise ImportError")

    def without(*flags):
        return finish(start("gpt_horovod", flags, env={"PYTHONPATH": str(tmp_path)}), check=False)

    assert "make horovod" in the_error(without())
    assert "--use-adasum" in without("--help").out
    assert without("sample", "--out-dir", tmp_path / "run").out.startswith("Every effort moves you")
    assert json.loads(without("eval", "--out-dir", tmp_path / "run", "--data", corpus).out)["tokens"] == 2600
