"""Pretrain a GPT in the original Transformer's style on any number of processes, with Horovod.

    make horovod                                   # once: builds Horovod for this torch
    horovodrun -np 4 python gpt_horovod.py
    horovodrun -np 4 python gpt_horovod.py --data synthetic
    python gpt_horovod.py sample --prompt "Every effort moves you"

The outline is that of gpt_ddp.py. Lines marked Horovod are all that distribution adds. Horovod calls
a process a worker, and its number its rank.
"""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import common
from common import UserError, setting

try:
    import horovod.torch as hvd
except ImportError:  # Only training needs it.
    hvd = None

#####################################
# Settings
#####################################

# fmt: off
_PRESETS: dict[str, dict[str, Any]] = {
    "base":   dict(vocab_size=5000, global_batch_size=128, batch_size=32, epochs=3, seed=42, lr=1e-4,
                   lr_schedule="constant", weight_decay=0.01, adam_beta2=0.999),
    "laptop": dict(vocab_size=2048, emb_dim=64, n_heads=2, n_layers=2, seq_len=64, drop_rate=0.0, seed=42, epochs=3,
                   lr=6e-3, min_lr=0.0, warmup_steps=30, lr_schedule="trapezoid", eval_interval=200),
}
# fmt: on


@dataclass
class Config(common.SamplingSettings, common.Settings):
    """the model, and Horovod"""

    SCRIPT = "gpt_horovod"
    COMMANDS = ("train", "sample", "eval")
    PRESETS = _PRESETS
    ALIASES = {"test_batch_size": "eval_batch_size"}  # as in Horovod's examples

    seq_len: int = setting(128, "tokens in a training window", fixed=True)
    emb_dim: int = setting(256, "width", fixed=True)
    n_heads: int = setting(8, "attention heads", fixed=True)
    n_layers: int = setting(6, "transformer blocks", fixed=True)
    ff_dim: int = setting(0, "width of the feed-forward (else 4 x --emb-dim)", fixed=True)
    drop_rate: float = setting(0.1, "dropout", zero=True, below=1, fixed=True)
    eval_batch_size: int = setting(0, "sequences per worker and pass in evaluation (else --batch-size)")
    no_cuda: bool = setting(False, "the same as --device cpu")
    fp16_allreduce: bool = setting(False, "send gradients as float16; the result then depends on the workers")
    use_adasum: bool = setting(False, "merge the workers' own steps by Adasum; needs MPI", fixed=True)
    scale_lr: bool = setting(False, "grow the global batch and the learning rate with the workers", fixed=True)


#####################################
# The data
#####################################


class GPTDataset(Dataset[tuple[Tensor, Tensor]]):
    """Windows of `max_length` inputs and their targets, one every `stride`. For evaluation, the last may be short."""

    def __init__(self, tokens: common.Tokens, max_length: int, stride: int, short_last: bool = False) -> None:
        self.tokens, self.max_length, self.stride = tokens, max_length, stride
        self.starts = range(0, len(tokens) - (1 if short_last else max_length), stride)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.tokens.examples(index * self.stride, self.max_length)


def synthetic_data(cfg: Config) -> tuple[GPTDataset, GPTDataset, float]:
    """Training and test sequences with a pattern in noise, and the lowest loss that any model can expect."""
    ids = np.random.default_rng(cfg.seed).integers(cfg.vocab_size, size=(6000, cfg.seq_len))
    pattern = {0: 1, 1: 2, 2: 3} | dict.fromkeys(range(10, cfg.seq_len, 10), 100)
    ids[:, list(pattern)] = list(pattern.values())
    # Every position but the first is a target. The pattern can cost nothing; the noise costs ln(vocabulary).
    floor = math.log(cfg.vocab_size) * (cfg.seq_len - len(pattern)) / (cfg.seq_len - 1)
    ends = np.arange(1, 6001) * cfg.seq_len
    tokens = common.Tokens([ids.ravel()], ends, ends, "synthetic", f"synthetic, {cfg.vocab_size} tokens")
    parts = tokens.cut(0, ends[4999]), tokens.cut(ends[4999], ends[-1])
    train_set, test_set = (GPTDataset(part, cfg.seq_len - 1, stride=cfg.seq_len) for part in parts)
    return train_set, test_set, floor


def my_share(windows: np.ndarray, batch_size: int) -> np.ndarray:
    """Horovod: shard the batch. This worker's windows, as (passes, batch), padded so that all make the same passes."""
    return common.deal(windows, hvd.size() if hvd else 1, batch_size)[hvd.rank() if hvd else 0]


def create_dataloader(dataset: GPTDataset, cfg: Config, first_step: int, pin: bool) -> DataLoader[Any]:
    """One item per optimizer step: this worker's inputs and targets, each (passes, batch, tokens)."""
    sampler = (
        my_share(common.global_batch(step, len(dataset), cfg.global_batch_size, cfg.seed), cfg.batch_size)
        for step in range(first_step, cfg.max_steps)
    )
    return DataLoader(dataset, batch_size=None, sampler=sampler, pin_memory=pin)


#####################################
# The model
#####################################


class MultiHeadAttention(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.n_heads, self.drop_rate = cfg.n_heads, cfg.drop_rate
        self.query, self.key, self.value, self.proj = (nn.Linear(cfg.emb_dim, cfg.emb_dim) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        b, t, _ = x.shape
        q, k, v = (f(x).view(b, t, self.n_heads, -1).transpose(1, 2) for f in (self.query, self.key, self.value))
        dropout = self.drop_rate if self.training else 0.0
        context = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)  # (b, heads, t, head_dim)
        return self.proj(context.transpose(1, 2).reshape(b, t, -1))


class TransformerBlock(nn.Module):
    """Post-norm: the norm follows each shortcut. In the book's block it comes before each branch."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.att = MultiHeadAttention(cfg)
        self.ff = nn.Sequential(nn.Linear(cfg.emb_dim, cfg.ff_dim), nn.ReLU(), nn.Linear(cfg.ff_dim, cfg.emb_dim))
        self.norm1 = nn.LayerNorm(cfg.emb_dim)
        self.norm2 = nn.LayerNorm(cfg.emb_dim)
        self.drop_shortcut = nn.Dropout(cfg.drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x + self.drop_shortcut(self.att(x)))
        return self.norm2(x + self.drop_shortcut(self.ff(x)))


class GPTModel(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.emb_dim)
        self.pos_emb = nn.Embedding(cfg.seq_len, cfg.emb_dim)
        self.drop_emb = nn.Dropout(cfg.drop_rate)
        self.trf_blocks = nn.Sequential(*(TransformerBlock(cfg) for _ in range(cfg.n_layers)))
        self.final_norm = nn.LayerNorm(cfg.emb_dim)
        self.out_head = nn.Linear(cfg.emb_dim, cfg.vocab_size, bias=False)
        for embedding in (self.tok_emb, self.pos_emb):  # From PyTorch's 1, they would take long to move.
            nn.init.normal_(embedding.weight, std=cfg.emb_dim**-0.5)

    def forward(self, in_idx: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits; or, given targets, the sum of their losses."""
        x = self.drop_emb(self.tok_emb(in_idx) + self.pos_emb.weight[: in_idx.shape[1]])
        x = self.final_norm(self.trf_blocks(x))
        return self.out_head(x) if targets is None else common.chunked_loss(x, self.out_head.weight, targets)


@torch.no_grad()
def generate(model: GPTModel, prompt: list[int], max_new_tokens: int, pick: Callable[[Tensor], int]) -> Iterator[int]:
    """Yield new tokens one by one. `pick` chooses each from its logits."""
    model.eval()
    ids, positions = list(prompt), model.pos_emb.weight
    for _ in range(max_new_tokens):
        ids.append(pick(model(torch.tensor([ids[-len(positions) :]], device=positions.device))[0, -1]))
        yield ids[-1]


#####################################
# Distributed set-up
#####################################


def horovod_setup() -> None:
    """Horovod: start the background thread that talks to the other workers."""
    # That thread looks for work once per cycle, in milliseconds. On a CPU it takes the core from training, and
    # under MPI it spins while it waits for the others: worst of all when there are more workers than cores.
    workers = int(os.getenv("HOROVOD_LOCAL_SIZE") or os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") or 1)
    crowded = workers > (os.cpu_count() or 1)
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "6" if crowded else "1" if torch.cuda.is_available() else "2")
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    # Horovod fuses whichever gradients happen to be ready together, and the rounding varies with that.
    # Fixed groups (see wrap_optimizer) that are never merged make every run alike, bit for bit.
    os.environ.setdefault("HOROVOD_DISABLE_GROUP_FUSION", "1")
    hvd.init()


def _launcher_chain() -> list[int]:
    """Horovod: under MPI, stopping horovodrun stops no worker. They notice by a change in this list."""
    import psutil  # comes with Horovod

    chain, process = [], psutil.Process().parent()
    with suppress(psutil.Error):  # mpirun, and above it the shell that horovodrun has turned into
        while process and "mpirun" in " ".join(process.cmdline()):
            chain.append(process.pid)
            process = process.parent()
    return chain


def sum_over_ranks(*values: float | Tensor) -> list[float]:
    """Horovod: add up each value over all workers. Metrics are averaged as a sum over a count."""
    totals = torch.tensor([float(value) for value in values], dtype=torch.float64)
    return (hvd.allreduce(totals, op=hvd.Sum, name=f"sums.{len(values)}") if hvd else totals).tolist()


def _apply_horovod_flags(cfg: Config) -> float:
    """Horovod: check and announce the three flags that break the first promise. Returns the rate's factor."""
    size, factor = hvd.size(), 1.0
    if cfg.use_adasum:
        if not hvd.mpi_enabled():
            raise UserError("Adasum needs MPI. Install Open MPI, run `make horovod`, and launch without --gloo.")
        if size & (size - 1):
            raise UserError(f"Adasum needs a power of two of workers, not {size}. Use -np {2 ** int(math.log2(size))}.")
        if cfg.dtype == "float16":
            raise UserError("Adasum steps during backward, before a scaled loss can be undone. Use --dtype float32.")
        cfg.grad_clip = 0.0
        common.notice(f"Adasum steps each worker's own optimizer: no clipping, and a resume needs {size} workers.")
    if cfg.scale_lr:
        common.fix_global_batch(cfg, cfg.batch_size * size, "batch_size")
        factor = cfg.global_batch_size / cfg.batch_size
        if cfg.use_adasum:  # Adasum scales by itself, but with NCCL it only averages within a machine.
            factor = hvd.local_size() if cfg.device.startswith("cuda") and hvd.nccl_built() else 1
        common.notice(f"--scale-lr: the global batch is {cfg.global_batch_size}, and the rate {factor:g} x --lr.")
    if cfg.use_adasum or cfg.scale_lr or cfg.fp16_allreduce:
        common.notice("with --use-adasum, --scale-lr or --fp16-allreduce, the result depends on the number of workers.")
    return factor


def wrap_optimizer(model: GPTModel, cfg: Config) -> Any:
    """Horovod: where DDP wraps the model, Horovod wraps the optimizer. Its hooks send gradients during backward."""
    return hvd.DistributedOptimizer(
        common.adamw(cfg, model.parameters()),
        named_parameters=model.named_parameters(),
        # Horovod: accumulate. The gradients are sent on the last of this many passes.
        backward_passes_per_step=len(my_share(np.arange(cfg.global_batch_size), cfg.batch_size)),
        compression=hvd.Compression.fp16 if cfg.fp16_allreduce else hvd.Compression.none,
        op=hvd.Adasum if cfg.use_adasum else hvd.Average,
        groups=1,  # Horovod: send all the gradients together, when the last is ready
    )


def load_checkpoint(run: common.Run, model: GPTModel, optimizer: Any, scaler: torch.GradScaler) -> dict[str, Any]:
    """Horovod: check that the workers agree, and give them all rank 0's weights and optimizer state."""
    common.check_ranks_agree(hvd.allgather_object(run.must_agree))
    # hvd.broadcast_optimizer_state would take a real step on workers whose optimizer is still empty.
    if checkpoint := hvd.broadcast_object(run.open(), root_rank=0):
        model.load_state_dict(checkpoint.pop("model_state_dict"))
        # Load after wrapping, as DistributedOptimizer starts with an empty state. Only Adasum saves several.
        states = checkpoint.pop("optimizer_state_dict")
        common.restore_optimizers([optimizer], scaler, states[hvd.rank() % len(states)])
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)  # Horovod: all start from the same weights
    return checkpoint


#####################################
# Training
#####################################


def calc_loss_batch(inputs: Tensor, targets: Tensor, model: Any, cfg: Config, device: torch.device) -> Tensor:
    """The sum of the losses, not their mean: sums can be added up over passes and workers."""
    with common.autocast(cfg, device):
        return model(inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True))


@torch.no_grad()
def evaluate_model(
    model: GPTModel, dataset: GPTDataset, tokenizer: common.Tokenizer | None, cfg: Config, limit: float = math.inf
) -> dict[str, Any]:
    """Score each token once, or an evenly spaced `limit` of them."""
    model.eval()
    loss_sum, n_tokens, n_bytes = 0.0, 0, 0
    for batch in my_share(common.held_out(len(dataset), limit / cfg.seq_len), cfg.eval_batch_size or cfg.batch_size):
        inputs, targets = dataset[batch]
        loss_sum += calc_loss_batch(inputs, targets, model, cfg, model.tok_emb.weight.device).item()
        n_tokens += int((targets != common.IGNORE).sum())
        n_bytes += tokenizer.count_bytes(targets) if tokenizer else 0
    return common.scores(*sum_over_ranks(loss_sum, n_tokens, n_bytes))  # Horovod: each worker has scored its share


def train(model: GPTModel, tokenizer: common.Tokenizer | None, cfg: Config, device: torch.device) -> None:
    rank, world_size, launcher = hvd.rank(), hvd.size(), _launcher_chain()
    lr_factor = _apply_horovod_flags(cfg)
    if tokenizer:
        train_tokens, val_tokens = common.load_split(cfg, tokenizer, cfg.seq_len + 1)
        dataset, floor = GPTDataset(train_tokens, cfg.seq_len, cfg.seq_len), None
        val_set = GPTDataset(val_tokens, cfg.seq_len, cfg.seq_len, short_last=True)
    else:
        dataset, val_set, floor = synthetic_data(cfg)
    steps_per_epoch = math.ceil(len(dataset) / cfg.global_batch_size)
    run = common.Run(cfg, tokenizer, dataset.tokens.fingerprint, steps_per_epoch)
    if cfg.use_adasum:
        run.identity["the number of workers (with Adasum)"] = world_size
    optimizer = wrap_optimizer(model, cfg)
    # float16 turns 1e-8 into 0 and 7e4 into inf, in arithmetic and on the wire. The scaler steers between.
    in_float16 = cfg.dtype == "float16" or (cfg.fp16_allreduce and not cfg.use_adasum)
    scaler = torch.GradScaler(device.type, init_scale=1024, enabled=in_float16)
    checkpoint = load_checkpoint(run, model, optimizer, scaler)
    fast_model = torch.compile(model) if common.can_compile(cfg, device) else model  # for training alone

    def train_step(inputs: Tensor, targets: Tensor, tokens_in_batch: int, lr: float) -> Tensor:
        optimizer.zero_grad()
        common.set_lr(optimizer, lr)
        loss_sum = torch.zeros((), device=device)  # stays on the device: reading it would stall a GPU
        for i in range(len(inputs)):
            loss = calc_loss_batch(inputs[i], targets[i], fast_model, cfg, device)
            # Horovod divides by the number of workers; we want the mean over the global batch's tokens.
            scaler.scale(loss * (world_size / tokens_in_batch)).backward()
            loss_sum += loss.detach()
        optimizer.synchronize()  # Horovod: wait for the averaged gradients, as it is those that we clip
        scaler.unscale_(optimizer)
        if cfg.grad_clip:
            nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip, foreach=True)
        # Horovod: step() would synchronize a second time. (Adasum has stepped already, and merges here.)
        with nullcontext() if cfg.use_adasum and world_size > 1 else optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        return loss_sum

    parameters = sum(p.numel() for p in model.parameters())
    flops = 6 * cfg.emb_dim * (cfg.n_layers * (4 * cfg.emb_dim + 2 * cfg.ff_dim + 2 * cfg.seq_len) + cfg.vocab_size)
    run.start(
        checkpoint, device, world_size, parameters, common.describe_data(cfg, dataset.tokens, val_set.tokens), flops
    )

    for inputs, targets in run.steps(create_dataloader(dataset, cfg, run.step, device.type == "cuda")):
        # Horovod: agree on stopping, as a signal may reach one worker first. This travels while we compute.
        launcher_is_gone = run.step % 10 == 0 and _launcher_chain() != launcher
        votes = hvd.allreduce_async(torch.tensor([int(run.wants_to_stop or launcher_is_gone)]), op=hvd.Sum, name="stop")
        model.train()
        common.seed_step(cfg.seed, run.step, rank)  # Horovod: each worker needs its own dropout masks
        tokens_in_batch = common.real_samples(run.step - 1, len(dataset), cfg.global_batch_size) * targets.shape[-1]
        lr = lr_factor * common.learning_rate(cfg, run.step)
        loss_sum = train_step(inputs, targets, tokens_in_batch, lr)
        run.tokens_seen += tokens_in_batch
        stopping = hvd.synchronize(votes).item()  # Horovod: wait for the vote to come in

        if run.due(cfg.log_interval):
            run.log_train(sum_over_ranks(loss_sum)[0] / tokens_in_batch, lr)  # Horovod: the whole batch's loss
        if run.due(cfg.eval_interval) or run.due(steps_per_epoch):
            with run.paused():
                run.log_eval(evaluate_model(model, val_set, tokenizer, cfg, cfg.eval_tokens))
                _print_sample(model, tokenizer, cfg)
        if run.due(cfg.save_interval) or stopping:
            with run.paused():  # Horovod: the workers are alike, except for their optimizers under Adasum
                state = common.optimizer_state([optimizer], scaler)
                run.save(model.state_dict(), hvd.allgather_object(state) if cfg.use_adasum else [state])
        if stopping:
            break

    final = evaluate_model(model, val_set, tokenizer, cfg, 16 * cfg.eval_tokens) if run.is_over else None
    run.finish(final, model)
    if final and floor:
        common.say(f"test loss {final['loss']:.4f}; the lowest possible on this data is {floor:.4f}")


#####################################
# The command line
#####################################


def _print_sample(model: GPTModel, tokenizer: common.Tokenizer | None, cfg: Config) -> None:
    if tokenizer:
        common.print_sample(cfg, tokenizer, generate, model)
    else:
        new = generate(model, [1, 2, 3], min(cfg.max_new_tokens, cfg.seq_len - 3), common.token_picker(cfg))
        common.say("sample: " * (cfg.command == "train") + str([1, 2, 3, *new]))


def build_model(cfg: Config) -> tuple[GPTModel, common.Tokenizer | None]:
    """A new model, or that of a run. Synthetic data has no tokenizer."""
    synthetic, beside = (cfg.data or tuple(cfg.stored.get("data", ()))) == ("synthetic",), None
    if source := common.weights_source(cfg):
        folder = Path(source).parent if Path(source).is_file() else Path(source)
        about, beside = common.run_settings(folder, cfg.SCRIPT), folder / "tokenizer"
        shape = ("vocab_size", "seq_len", "emb_dim", "n_heads", "n_layers", "ff_dim")
        cfg.adopt(source, **{name: about[name] for name in shape})
        if cfg.data and synthetic != (about["data"] == ["synthetic"]):
            raise UserError(f"{source} was trained on {about['data'][0]}, and text and synthetic data don't mix.")
        synthetic = about["data"] == ["synthetic"]
        if synthetic and cfg.command == "eval":
            cfg.seed = about["seed"]  # It decides which sequences are the test set.
    if synthetic and (cfg.vocab_size <= 100 or cfg.seq_len < 4):
        raise UserError("synthetic data needs a --vocab-size above 100 and a --seq-len of 4 or more. Raise them.")
    if synthetic:
        cfg.data, cfg.tokenizer = ("synthetic",), "none"
    tokenizer = None if synthetic else common.load_tokenizer(cfg, beside)
    cfg.ff_dim = cfg.ff_dim or 4 * cfg.emb_dim
    common.check_divides(cfg, "n_heads", "emb_dim")
    if cfg.command == "train":
        parameters = cfg.emb_dim * (cfg.n_layers * (4 * cfg.emb_dim + 2 * cfg.ff_dim) + 2 * cfg.vocab_size)
        common.check_memory(cfg, parameters, cfg.seq_len * cfg.n_layers * cfg.emb_dim, hvd.size())

    torch.manual_seed(cfg.seed)
    model = GPTModel(cfg)
    if source:
        saved = common.load_tensors(Path(source)) if Path(source).is_file() else common.run_weights(folder)
        common.load_weights(model, saved, source)
    return model, tokenizer


def main() -> None:
    with common.plain_errors():
        if hvd:
            horovod_setup()  # First of all: once workers are connected, one that fails leaves no other waiting.
        cfg = Config.parse(__doc__)
        if cfg.command == "train" and not hvd:
            raise UserError("training needs Horovod. Install it with `make horovod`: pip alone can't build it.")
        cfg.device = "cpu" if cfg.no_cuda or not (cfg.device or torch.cuda.is_available()) else cfg.device
        # Horovod: pin this worker to one GPU. The local rank numbers the workers on this machine.
        device = common.pick_device(cfg, *((hvd.local_rank(), hvd.local_size()) if hvd else (0, 1)))
        if cfg.command == "train" and device.type == "cuda" and not hvd.cuda_built():
            raise UserError("Horovod was built without CUDA. Install nvcc and run `make horovod`, or add --no-cuda.")
        model, tokenizer = build_model(cfg)
        model.to(device)
        if cfg.command == "train":
            train(model, tokenizer, cfg, device)
        elif cfg.command == "sample":
            _print_sample(model, tokenizer, cfg)
        else:
            if tokenizer:
                dataset = GPTDataset(common.load_eval_tokens(cfg, tokenizer), cfg.seq_len, cfg.seq_len, True)
            else:
                dataset = synthetic_data(cfg)[1]
            common.say(json.dumps(evaluate_model(model, dataset, tokenizer, cfg)))
        if hvd:
            hvd.barrier()  # Horovod: the first worker to leave shuts it down for all


if __name__ == "__main__":
    main()
