"""Machines fail, and nothing is lost or left waiting."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest
import torch
from helpers import (
    SCRIPTS,
    TORCHRUN_SCRIPTS,
    assert_identical_weights,
    assert_same_losses,
    family,
    finish,
    free_port,
    kill,
    needs_horovod,
    refused,
    run,
    start,
    summary,
    the_error,
    tiny,
    wait_until,
)

import common

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these tests use POSIX signals and limits")
slow = pytest.mark.slow
ENDLESS = ("--max-steps", 10**6, "--save-interval", 10**6, "--eval-interval", 10**6)


def is_training(folder):
    return (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size > 0


def workers(launcher):
    """In the order of their ranks."""
    found = {}
    for process in family(launcher)[1:]:
        names = ("RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK")
        if rank := next((process.environ()[name] for name in names if name in process.environ()), None):
            found[int(rank)] = process  # a worker comes after the shell that started it
    return [found[rank] for rank in sorted(found)]


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


@pytest.mark.parametrize(
    ("script", "victim", "number"),
    [
        ("gpt_ddp", "launcher", "SIGINT"),
        ("gpt_ddp", "rank 1", "SIGTERM"),
        pytest.param("gpt_ddp", "launcher", "SIGKILL", marks=slow),
        pytest.param("cbow_ddp", "launcher", "SIGTERM", marks=slow),
        pytest.param("llama_fsdp", "launcher", "SIGTERM", marks=slow),
        pytest.param("gpt_horovod --gloo", "launcher", "SIGTERM", marks=[needs_horovod, slow]),
        pytest.param("gpt_horovod --mpi", "launcher", "SIGTERM", marks=[needs_horovod, slow]),
    ],
)
def test_after_a_signal_all_ranks_save_and_leave(script, victim, number, corpus, tmp_path):
    script, *launcher = script.split()
    process = start(script, tiny(script, corpus, tmp_path, *ENDLESS), ranks=2, launcher=launcher)
    wait_until(lambda: is_training(tmp_path), process)
    ranks, everyone = workers(process), family(process)
    try:
        (process if victim == "launcher" else ranks[1]).send_signal(getattr(signal, number))
        wait_until(lambda: all_gone(ranks), timeout=30)
    finally:
        kill(everyone)
        process.communicate()
    last_logged = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert common.newest_checkpoint(tmp_path)["step"] == last_logged


@slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_kill_9_of_one_rank_and_then_of_all_during_a_save_loses_nothing(script, corpus, tmp_path):
    def flags(out):
        return tiny(script, corpus, tmp_path / out, "--max-steps", 60, "--save-interval", 2)

    run(script, *flags("whole"), ranks=2)
    process = start(script, flags("run"), ranks=2)
    wait_until(lambda: common.checkpoints(tmp_path / "run"), process)
    ranks = workers(process)
    ranks[1].kill()
    wait_until(lambda: all_gone(ranks), timeout=30)
    assert finish(process, check=False).status != 0

    process, before = start(script, flags("run"), ranks=2), common.checkpoints(tmp_path / "run")
    wait_until(lambda: common.checkpoints(tmp_path / "run") != before, process)
    everyone = family(process)
    while process.poll() is None and not any((tmp_path / "run" / "checkpoints").glob(".*.partial")):
        pass
    kill(everyone)
    assert finish(process, check=False).status != 0
    run(script, *flags("run"), ranks=2)
    assert_identical_weights(tmp_path / "whole", tmp_path / "run")
    assert_same_losses(tmp_path / "whole", tmp_path / "run", tolerance=0)


@slow
def test_kill_9_while_tokenising(english, tmp_path):
    (tmp_path / "long.txt").write_text(english * 30, "utf-8")

    def flags(name):
        return tiny("gpt_ddp", tmp_path / "long.txt", tmp_path / name, "--cache-dir", tmp_path / f"{name}-cache")

    process = start("gpt_ddp", flags("run"))
    wait_until(lambda: any(tmp_path.glob("run-cache/tokens/.*.bin.partial")), process)
    process.kill()
    process.communicate()
    assert not any(tmp_path.glob("run-cache/tokens/*.json"))
    run("gpt_ddp", *flags("run"))
    run("gpt_ddp", *flags("whole"))
    assert_identical_weights(tmp_path / "whole", tmp_path / "run")


@slow
@pytest.mark.parametrize("script", TORCHRUN_SCRIPTS)
def test_torchrun_restarts_recover_unaided(script, corpus, tmp_path):
    def flags(out):
        return tiny(script, corpus, tmp_path / out, "--max-steps", 100, "--save-interval", 5, "--overwrite")

    launcher = ["--max-restarts", "1", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    process = start(script, flags("run"), ranks=2, launcher=launcher)
    wait_until(lambda: common.checkpoints(tmp_path / "run"), process)
    workers(process)[0].kill()
    assert "resuming from step" in finish(process, timeout=120).out
    run(script, *flags("whole"), ranks=2)
    assert_identical_weights(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize(("script", "ranks"), [("gpt_ddp", 2), ("cbow_ddp", 2), ("llama_fsdp", 1)])
def test_a_loss_that_is_not_finite_stops_all_and_keeps_the_last_good_checkpoint(script, ranks, corpus, tmp_path):
    run(script, *tiny(script, corpus, tmp_path, "--stop-after", 5))
    (good,) = common.checkpoints(tmp_path)
    before = good.read_bytes()
    error = refused(script, *tiny(script, corpus, tmp_path, "--lr", 1e30, "--log-interval", 100), ranks=ranks)
    assert "not finite" in error and "--lr" in error
    assert common.checkpoints(tmp_path) == [good] and good.read_bytes() == before
    if script == "cbow_ddp":
        (saved,) = tmp_path.glob("*_ERROR.pth")
        assert "embedding.weight" in error and torch.load(saved)["weight"].shape[1] == 16


@pytest.mark.parametrize("script", ["gpt_ddp", "llama_fsdp"])
def test_a_failed_write_is_a_plain_error_and_spares_older_checkpoints(script, corpus, tmp_path):
    """A limit on the size of files fails a write just where a full disk would."""
    import resource

    run(script, *tiny(script, corpus, tmp_path, "--stop-after", 5))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # noqa: E731
    result = finish(start(script, tiny(script, corpus, tmp_path), preexec_fn=limit), check=False)
    assert "step_00000020" in the_error(result) and result.status == 2 and "Traceback" not in result.err
    assert "resuming from step 5" in run(script, *tiny(script, corpus, tmp_path)).out


def test_an_unwritable_folder_is_refused_before_training(corpus, tmp_path):
    (tmp_path / "file").touch()
    for flag in ("--out-dir", "--cache-dir"):
        result = run("gpt_ddp", *tiny("gpt_ddp", corpus, tmp_path, flag, tmp_path / "file" / "below"), check=False)
        assert "below" in the_error(result) and "train loss" not in result.out


def test_a_second_run_in_the_same_folder_is_refused(corpus, tmp_path):
    first = start("gpt_ddp", tiny("gpt_ddp", corpus, tmp_path, *ENDLESS, "--log-interval", 50))
    try:
        wait_until(lambda: is_training(tmp_path), first)
        assert "another run is using" in refused("gpt_ddp", *tiny("gpt_ddp", corpus, tmp_path, "--overwrite"))
    finally:
        first.terminate()
    assert "stopped at step" in finish(first).out


@slow
def test_two_runs_share_a_cache(english, tmp_path):
    (tmp_path / "long.txt").write_text(english * 10, "utf-8")
    cache = ("--cache-dir", tmp_path / "cache")
    both = [start("gpt_ddp", tiny("gpt_ddp", tmp_path / "long.txt", tmp_path / name, *cache)) for name in "ab"]
    for process in both:
        finish(process)
    assert_identical_weights(tmp_path / "a", tmp_path / "b")
    assert len(list(tmp_path.glob("cache/tokens/*.bin"))) == 1


def two_nodes(script, corpus, tmp_path, *flags, second=()):
    """Two torchruns on loopback. Each has its own working folder, and so its own `run` and `cache`."""
    port, nodes = free_port(), []
    for node in (0, 1):
        (tmp_path / str(node)).mkdir(exist_ok=True)
        launcher = ["--nnodes", "2", "--node-rank", str(node), "--master-addr", "127.0.0.1", "--master-port", port]
        args = tiny(script, corpus, "run", "--cache-dir", "cache", *flags, *(second if node else ()))
        nodes.append(start(script, args, launcher=launcher, cwd=tmp_path / str(node)))
    return [finish(node, check=False, timeout=120) for node in nodes]


@pytest.mark.parametrize("script", ["gpt_ddp", pytest.param("cbow_ddp", marks=slow)])
def test_two_machines_without_a_shared_disk_train_and_resume(script, corpus, tmp_path):
    for flags in (["--stop-after", 7], []):
        assert [node.status for node in two_nodes(script, corpus, tmp_path, *flags)] == [0, 0]
    run(script, *tiny(script, corpus, tmp_path / "one"))
    assert_same_losses(tmp_path / "one", tmp_path / "0" / "run")
    assert any((tmp_path / "1").glob("cache/tokens/*.bin")) and not (tmp_path / "1" / "run").exists()


@slow
def test_shards_without_a_shared_disk_say_what_to_copy(corpus, tmp_path):
    assert [node.status for node in two_nodes("llama_fsdp", corpus, tmp_path, "--stop-after", 7)] == [0, 0]
    shards = os.path.join("run", "checkpoints", "step_00000007")
    for node in two_nodes("llama_fsdp", corpus, tmp_path):
        assert shards in the_error(node) and "Copy" in the_error(node)
    for source, target in ("01", "10"):
        shutil.copytree(tmp_path / source / shards, tmp_path / target / shards, dirs_exist_ok=True)
    assert [node.status for node in two_nodes("llama_fsdp", corpus, tmp_path)] == [0, 0]
    assert summary(tmp_path / "0" / "run")["step"] == 20


@pytest.mark.parametrize("difference", ["--data", pytest.param("--lr", marks=slow), pytest.param("--typo", marks=slow)])
def test_machines_that_differ_stop_instead_of_training(difference, corpus, tmp_path):
    (tmp_path / "other.txt").write_text(corpus.read_text().upper())
    value = tmp_path / "other.txt" if difference == "--data" else 0.5
    first, second = two_nodes("gpt_ddp", corpus, tmp_path, second=[difference, value])
    assert difference in the_error(second) and the_error(first) and "train loss" not in first.out
