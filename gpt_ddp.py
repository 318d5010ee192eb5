"""Pretrain the book's GPT-2 on any number of processes, with DistributedDataParallel.

    python gpt_ddp.py                              # one process
    torchrun --nproc_per_node 4 gpt_ddp.py         # four: the same training, sooner
    python gpt_ddp.py sample --prompt "Every effort moves you"
    python gpt_ddp.py eval --data other.txt
    python gpt_ddp.py export --to my-gpt           # a folder for transformers

Sections follow the chapters of Raschka's "Build a Large Language Model (From Scratch)".
Lines marked DDP are all that distribution adds.

A process is called a rank, and world_size is their number. Each step's global batch is shared out among
the ranks, and a rank gets through its share in one or more passes of at most --batch-size windows.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

import common
from common import UserError, setting

#####################################
# Settings
#####################################

# fmt: off
_GPT2 = dict(epochs=50, warmup_steps=20, log_interval=10)
_SMALL = dict(optimizer="muon", lr_schedule="trapezoid", min_lr=0.0, weight_decay=0.0, adam_beta1=0.7, init_std=0.05,
              tie_head=False, drop_rate=0.0, n_heads=2)
_PRESETS: dict[str, dict[str, Any]] = {
    "gpt2-small":  _GPT2,  # Its sizes are the defaults below.
    "gpt2-medium": dict(_GPT2, emb_dim=1024, n_heads=16, n_layers=24, lr=3e-4, batch_size=16),
    "gpt2-large":  dict(_GPT2, emb_dim=1280, n_heads=20, n_layers=36, lr=2.5e-4, batch_size=8),
    "gpt2-xl":     dict(_GPT2, emb_dim=1600, n_heads=25, n_layers=48, lr=2e-4, batch_size=4),
    "book":        dict(_GPT2, tie_head=False, init_std=0.0, lr_schedule="constant", warmup_steps=0, grad_clip=0.0,
                        adam_beta2=0.999),
    "finetune":    dict(seq_len=256, global_batch_size=8, batch_size=4, max_steps=100, lr=1e-4, warmup_steps=5,
                        drop_rate=0.0, log_interval=10, eval_interval=50),
    "laptop":      dict(_SMALL, vocab_size=4096, emb_dim=64, n_layers=2, seq_len=64, global_batch_size=96,
                        batch_size=48, max_steps=300, lr=0.03, muon_lr=0.03, weight_decay=0.1, warmup_steps=5,
                        log_interval=10, eval_interval=50),
    "speedrun":    dict(_SMALL, vocab_size=2048, emb_dim=32, n_layers=1, seq_len=16, global_batch_size=64,
                        batch_size=64, max_steps=100, lr=0.045, muon_lr=0.034, warmup_steps=2),
    "speedrun-bytes": dict(_SMALL, tokenizer="bytes", emb_dim=64, n_layers=1, seq_len=32, max_steps=850, lr=0.01,
                           muon_lr=0.015, warmup_steps=5, adam_beta2=0.99),
}
# fmt: on


@dataclass
class Config(common.SamplingSettings, common.Settings):
    """the model and its optimizer"""

    SCRIPT = "gpt_ddp"
    COMMANDS = ("train", "sample", "eval", "export")
    PRESETS = _PRESETS

    seq_len: int = setting(1024, "tokens in a training window", fixed=True)
    stride: int = setting(0, "tokens from one window's start to the next (else --seq-len)", fixed=True)
    context_length: int = setting(0, "positions that the model knows (else --seq-len)", fixed=True)
    padded_vocab_size: int = setting(0, "embedding rows (else the next multiple of 64)", fixed=True)
    emb_dim: int = setting(768, "width", fixed=True)
    n_heads: int = setting(12, "attention heads", fixed=True)
    n_layers: int = setting(12, "transformer blocks", fixed=True)
    drop_rate: float = setting(0.1, "dropout", zero=True, below=1, fixed=True)
    qkv_bias: bool = setting(False, "give queries, keys and values a bias", fixed=True)
    tie_head: bool = setting(True, "use the token embeddings as the output head", fixed=True)
    init_std: float = setting(0.02, "spread of the initial weights; 0 keeps PyTorch's own", zero=True, fixed=True)
    init_embeddings: str = setting("", "start from token embeddings made by cbow_ddp.py")
    optimizer: Literal["adamw", "muon"] = setting("adamw", "for the blocks' matrices", fixed=True)
    muon_lr: float = setting(0.02, "Muon's peak rate; --lr is AdamW's")
    chunked_loss: bool = setting(True, "never hold all the logits at once")
    profile: bool = setting(False, "trace a few steps, and print where their time goes")
    to: str = setting("", "the folder that export writes")


#####################################
# Chapter 2: the data
#####################################


class GPTDatasetV1(Dataset[tuple[Tensor, Tensor]]):
    """The book's sliding window (2.6), over memory-mapped tokens instead of a list."""

    def __init__(self, tokens: common.Tokens, max_length: int, stride: int) -> None:
        self.tokens, self.max_length, self.stride = tokens, max_length, stride

    def __len__(self) -> int:
        return len(range(0, len(self.tokens) - self.max_length, self.stride))

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        """One window's inputs and targets, or an array of them. Outside the data, targets count for nothing."""
        return self.tokens.examples(index * self.stride, self.max_length)


def my_share(windows: np.ndarray, batch_size: int) -> np.ndarray:
    """DDP: this rank's windows, as (passes, batch). Padding gives all ranks the same number of passes."""
    return common.deal(windows, dist.get_world_size(), batch_size)[dist.get_rank()]


def create_dataloader_v1(dataset: GPTDatasetV1, cfg: Config, first_step: int, pin: bool) -> DataLoader[Any]:
    """One item per optimizer step: this rank's inputs and targets, each (passes, batch, tokens).

    The book's DistributedSampler splits the epoch among the ranks and then batches, so more ranks mean a
    bigger batch and another result. It also repeats windows to even out the ranks, and can't start in the
    middle of an epoch. Ours first picks the step's global batch, and then splits that.
    """
    sampler = (
        my_share(common.global_batch(step, len(dataset), cfg.global_batch_size, cfg.seed), cfg.batch_size)
        for step in range(first_step, cfg.max_steps)
    )
    return DataLoader(dataset, batch_size=None, sampler=sampler, pin_memory=pin)


#####################################
# Chapters 3 and 4: the model
#####################################

# When generating, a block keeps its keys and values, so that each new token needs only its own computed.
KVCache = list[Tensor]  # empty at first, then [keys, values]


class MultiHeadAttention(nn.Module):
    def __init__(self, cfg: dict[str, Any]) -> None:
        super().__init__()
        self.n_heads, self.drop_rate = cfg["n_heads"], cfg["drop_rate"]
        self.qkv = nn.Linear(cfg["emb_dim"], 3 * cfg["emb_dim"], bias=cfg["qkv_bias"])
        self.proj = nn.Linear(cfg["emb_dim"], cfg["emb_dim"])

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        b, t, _ = x.shape
        parts = self.qkv(x).chunk(3, dim=-1)
        q, k, v = (part.view(b, t, self.n_heads, -1).transpose(1, 2) for part in parts)  # (b, heads, t, head_dim)
        if cache is not None:
            if cache:  # After the prompt, t is 1, and that token sees all before it.
                k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)
            cache[:] = k, v
        dropout = self.drop_rate if self.training else 0.0
        context = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=t > 1)
        return self.proj(context.transpose(1, 2).reshape(b, t, -1))


class FeedForward(nn.Module):
    def __init__(self, cfg: dict[str, Any]) -> None:
        super().__init__()
        width = cfg["emb_dim"]
        self.layers = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class TransformerBlock(nn.Module):
    def __init__(self, cfg: dict[str, Any]) -> None:
        super().__init__()
        self.att = MultiHeadAttention(cfg)
        self.ff = FeedForward(cfg)
        self.norm1 = nn.LayerNorm(cfg["emb_dim"])
        self.norm2 = nn.LayerNorm(cfg["emb_dim"])
        self.drop_shortcut = nn.Dropout(cfg["drop_rate"])

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.drop_shortcut(self.att(self.norm1(x), cache))
        return x + self.drop_shortcut(self.ff(self.norm2(x)))


class GPTModel(nn.Module):
    """Takes the book's config dict. `tie_head`, `init_std` and `chunked_loss` are optional additions to it."""

    def __init__(self, cfg: dict[str, Any]) -> None:
        super().__init__()
        self.cfg = cfg
        self.tok_emb = nn.Embedding(cfg["vocab_size"], cfg["emb_dim"])
        self.pos_emb = nn.Embedding(cfg["context_length"], cfg["emb_dim"])
        self.drop_emb = nn.Dropout(cfg["drop_rate"])
        self.trf_blocks = nn.ModuleList(TransformerBlock(cfg) for _ in range(cfg["n_layers"]))
        self.final_norm = nn.LayerNorm(cfg["emb_dim"])
        self.out_head = nn.Linear(cfg["emb_dim"], cfg["vocab_size"], bias=False)
        if cfg.get("tie_head"):
            self.out_head.weight = self.tok_emb.weight
        if std := cfg.get("init_std"):  # GPT-2's initial weights; the book keeps PyTorch's
            for name, p in self.named_parameters():
                if name.endswith(("proj.weight", "layers.2.weight")):  # 2 per block add to the shortcut
                    nn.init.normal_(p, std=std / math.sqrt(2 * cfg["n_layers"]))
                elif p.ndim == 2:
                    nn.init.normal_(p, std=std)
                elif name.endswith("bias"):
                    nn.init.zeros_(p)

    def features(self, in_idx: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """What the head sees: (batch, tokens, emb_dim)."""
        seen = caches[0][0].shape[2] if caches and caches[0] else 0
        x = self.drop_emb(self.tok_emb(in_idx) + self.pos_emb.weight[seen : seen + in_idx.shape[1]])
        for i, block in enumerate(self.trf_blocks):
            x = block(x, caches[i] if caches else None)
        return self.final_norm(x)

    def forward(self, in_idx: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits, as in the book; or, given targets, the sum of their losses."""
        x = self.features(in_idx)
        if targets is None:
            return self.out_head(x)
        if self.cfg.get("chunked_loss", True):  # The logits would be the largest tensor by far.
            return common.chunked_loss(x, self.out_head.weight, targets)
        return F.cross_entropy(self.out_head(x).flatten(0, 1), targets.flatten(), reduction="sum")


@torch.no_grad()
def generate(
    model: GPTModel,
    prompt: list[int],
    max_new_tokens: int,
    pick: Callable[[Tensor], int] = lambda logits: int(logits.argmax()),
    use_cache: bool = True,
) -> Iterator[int]:
    """Yield new tokens one by one (4.7, 5.3). `pick` chooses each from its logits."""
    model.eval()
    ids, context_length = list(prompt), model.cfg["context_length"]
    caches: list[KVCache] = []
    for _ in range(max_new_tokens):
        if use_cache and caches and len(ids) <= context_length:
            new = ids[-1:]
        else:  # Once the window slides, every token has a new position, and the cache is of no use.
            new, caches = ids[-context_length:], [[] for _ in model.trf_blocks]
        x = model.features(torch.tensor([new], device=model.tok_emb.weight.device), caches)
        ids.append(pick(model.out_head(x[0, -1])))
        yield ids[-1]


#####################################
# Appendix A.9: distributed set-up
#####################################


def ddp_setup() -> None:
    """DDP: join the other ranks. torchrun tells each process who it is, in environment variables."""
    # Two libraries move tensors: NCCL those on a GPU, and gloo the rest (on Windows, all of them).
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    # Usually, init_process_group(backend) is all there is to it: it finds the other ranks through a key-value
    # store at MASTER_ADDR. We open the store ourselves, so that a restart doesn't find dead ranks' addresses.
    if "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(common.attempt_name(store, rank, world_size), store)
    else:  # Plain `python` is a group of one, so the code below has no second case.
        store, rank, world_size = dist.FileStore(common.scratch_file(), 1), 0, 1
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def sum_over_ranks(*values: float | Tensor) -> list[float]:
    """DDP: add up each value over all ranks. Every rank must call this, and all get the result."""
    totals = torch.tensor([float(value) for value in values], dtype=torch.float64)
    dist.all_reduce(totals)
    return totals.tolist()


def load_checkpoint(run: common.Run) -> dict[str, Any]:
    """DDP: check that the ranks agree. Then rank 0 sends its checkpoint, so machines need share no disk."""
    views = [None] * dist.get_world_size()
    dist.all_gather_object(views, run.must_agree)
    common.check_ranks_agree(views)
    message = [run.open()]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(message, src=0)
    return message[0]


def wrap_in_ddp(model: GPTModel, device: torch.device) -> Any:
    """DDP: copy rank 0's weights to all, and average the gradients during every backward pass."""
    if dist.get_world_size() == 1:
        return model
    ddp_model = DDP(model, gradient_as_bucket_view=True)
    # DDP sends gradients in buckets, which it rearranges after its first pass. That changes the rounding,
    # so get it over with now: a resumed run then matches an unbroken one bit for bit.
    token = torch.zeros(1, 1, dtype=torch.long, device=device)
    ddp_model(token, token).backward()
    return ddp_model


#####################################
# Chapter 5 and appendix D: training
#####################################


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made orthogonal so that rare directions are learnt as fast.

    It is not in the book and not distributed: skip it on a first reading.
    torch.optim.Muon does the same in bfloat16, which most CPUs can only emulate.
    """

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for p in group["params"]:
            p.grad.nan_to_num_()  # Clipping passes on a float16 overflow that only AdamW's scaler has seen.
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            momentum.lerp_(p.grad, 1 - group["momentum"])
            x = p.grad.lerp(momentum, group["momentum"])  # Nesterov's look-ahead
            tall = len(x) > len(x.T)
            x = (x.T if tall else x) / (x.norm() + 1e-7)
            for _ in range(5):  # Newton-Schulz: each round pushes all singular values towards 1
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
            p.mul_(1 - group["lr"] * group["weight_decay"])
            p.sub_(x.T if tall else x, alpha=group["lr"] * max(1, len(p) / len(p.T)) ** 0.5)


def create_optimizers(model: GPTModel, cfg: Config) -> list[torch.optim.Optimizer]:
    if cfg.optimizer == "adamw":
        return [common.adamw(cfg, model.parameters())]
    matrices = [p for p in model.trf_blocks.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    return [common.adamw(cfg, rest), Muon(matrices, cfg.muon_lr, cfg.weight_decay)]


@torch.profiler.record_function("forward")
def calc_loss_batch(inputs: Tensor, targets: Tensor, model: Any, cfg: Config, device: torch.device) -> Tensor:
    """The sum of the losses, where the book takes their mean: sums can be added up over passes and ranks."""
    with common.autocast(cfg, device):
        return model(inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True))


@torch.no_grad()
def evaluate_model(
    model: GPTModel, tokens: common.Tokens, tokenizer: common.Tokenizer, cfg: Config, limit: float = math.inf
) -> dict[str, Any]:
    """Score each token once, or an evenly spaced `limit` of them (5.1)."""
    model.eval()
    dataset, device = GPTDatasetV1(tokens, cfg.seq_len, stride=cfg.seq_len), model.tok_emb.weight.device
    windows = common.held_out(math.ceil((len(tokens) - 1) / cfg.seq_len), limit / cfg.seq_len)
    loss_sum, n_tokens, n_bytes = 0.0, 0, 0
    for batch in my_share(windows, cfg.batch_size):
        inputs, targets = dataset[batch]
        loss_sum += calc_loss_batch(inputs, targets, model, cfg, device).item()
        n_tokens += int((targets != common.IGNORE).sum())
        n_bytes += tokenizer.count_bytes(targets)
    return common.scores(*sum_over_ranks(loss_sum, n_tokens, n_bytes))  # DDP: each rank has scored its share


def train(model: GPTModel, tokenizer: common.Tokenizer, cfg: Config, device: torch.device) -> None:
    """The book's train_model_simple (5.2), with warm-up, decay and clipping (appendix D)."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    train_tokens, val_tokens = common.load_split(cfg, tokenizer, cfg.seq_len + 1)
    dataset = GPTDatasetV1(train_tokens, cfg.seq_len, cfg.stride)
    run = common.Run(cfg, tokenizer, train_tokens.fingerprint, math.ceil(len(dataset) / cfg.global_batch_size))
    optimizers = create_optimizers(model, cfg)
    # In float16 the scaler keeps small gradients above 0. Otherwise it passes backward() and step() through.
    scaler = torch.GradScaler(device.type, enabled=cfg.dtype == "float16")
    if checkpoint := load_checkpoint(run):
        model.load_state_dict(checkpoint.pop("model_state_dict"))
        common.restore_optimizers(optimizers, scaler, checkpoint.pop("optimizer_state_dict"))
    ddp_model = wrap_in_ddp(model, device)
    fast_model = torch.compile(ddp_model) if common.can_compile(cfg, device) else ddp_model  # for training alone

    def train_step(inputs: Tensor, targets: Tensor, tokens_in_batch: int, lr: float) -> Tensor:
        model.zero_grad()
        loss_sum = torch.zeros((), device=device)  # stays on the device: reading it would stall a GPU
        for i in range(len(inputs)):
            # DDP: backward averages the gradients over the ranks. Until the last pass, no_sync just piles them up.
            is_last = i == len(inputs) - 1
            with nullcontext() if is_last or world_size == 1 else ddp_model.no_sync():
                loss = calc_loss_batch(inputs[i], targets[i], fast_model, cfg, device)
                # DDP divides by the number of ranks; we want the mean over the global batch's tokens.
                scaler.scale(loss * (world_size / tokens_in_batch)).backward()
            loss_sum += loss.detach()
        # DDP: all ranks now hold the same gradients, so each takes the same step on its own copy.
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        if cfg.grad_clip:
            nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip, foreach=device.type != "mps")
        for optimizer in optimizers:
            common.set_lr(optimizer, lr * optimizer.defaults["lr"] / cfg.lr)  # each from its own peak
            scaler.step(optimizer)
        scaler.update()
        return loss_sum

    parameters = sum(p.numel() for p in model.parameters())
    # Operations per token, from which the log works out how much of a GPU's peak we use (MFU).
    flops = 6 * cfg.emb_dim * (cfg.n_layers * (12 * cfg.emb_dim + 2 * cfg.seq_len) + cfg.padded_vocab_size)
    run.start(checkpoint, device, world_size, parameters, common.describe_data(cfg, train_tokens, val_tokens), flops)
    if cfg.init_from and not checkpoint:
        run.log_eval(evaluate_model(model, val_tokens, tokenizer, cfg, cfg.eval_tokens))

    for inputs, targets in run.steps(create_dataloader_v1(dataset, cfg, run.step, device.type == "cuda")):
        model.train()
        common.seed_step(cfg.seed, run.step, rank)  # DDP: each rank needs its own dropout masks
        # run.step counts from 1, and batches from 0. An epoch's last batch may be short.
        tokens_in_batch = common.real_samples(run.step - 1, len(dataset), cfg.global_batch_size) * cfg.seq_len
        lr = common.learning_rate(cfg, run.step)
        loss_sum = train_step(inputs, targets, tokens_in_batch, lr)
        run.tokens_seen += tokens_in_batch
        stopping = sum_over_ranks(run.wants_to_stop)[0] > 0  # DDP: all stop if one is told to

        if run.due(cfg.log_interval):
            run.log_train(sum_over_ranks(loss_sum)[0] / tokens_in_batch, lr)  # DDP: the whole batch's loss
        if run.due(cfg.eval_interval):
            with run.paused():
                run.log_eval(evaluate_model(model, val_tokens, tokenizer, cfg, cfg.eval_tokens))
                common.print_sample(cfg, tokenizer, generate, model)
        if run.due(cfg.save_interval) or stopping:
            with run.paused():  # DDP: the copies are alike, so rank 0's is all that we save
                run.save(model.state_dict(), common.optimizer_state(optimizers, scaler))
        if stopping:
            break

    final = evaluate_model(model, val_tokens, tokenizer, cfg, 16 * cfg.eval_tokens) if run.is_over else None
    run.finish(final, model)


#####################################
# Chapters 5.4 and 5.5: weights in and out
#####################################

# Our names, Hugging Face's, and those of the book's main chapters (ours are its fast variant's).
_NAMES = [
    ("tok_emb.", "transformer.wte.", None),
    ("pos_emb.", "transformer.wpe.", None),
    ("trf_blocks.", "transformer.h.", None),
    ("final_norm.", "transformer.ln_f.", None),
    ("out_head.", "lm_head.", None),
    (".norm1.", ".ln_1.", None),
    (".norm2.", ".ln_2.", None),
    (".att.qkv.", ".attn.c_attn.", None),
    (".att.proj.", ".attn.c_proj.", ".att.out_proj."),
    (".ff.layers.0.", ".mlp.c_fc.", None),
    (".ff.layers.2.", ".mlp.c_proj.", None),
    (".weight", ".weight", ".scale"),
    (".bias", ".bias", ".shift"),
]


def _flip(hf_name: str, tensor: Tensor) -> Tensor:
    """Hugging Face's GPT-2 stores the blocks' matrices transposed."""
    return tensor.T if ".c_" in hf_name and tensor.ndim == 2 else tensor


def _to_our_names(saved: dict[str, Any]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in saved.get("model_state_dict", saved).items():
        name = re.sub(r"^(module\.|_orig_mod\.)+", "", str(name))
        name = re.sub(r"^(?=wte|wpe|h\.|ln_f)", "transformer.", name)
        if not isinstance(tensor, Tensor) or name.endswith((".mask", ".attn.bias", ".attn.masked_bias")):
            continue  # Causal masks are not weights.
        tensor = _flip(name, tensor)
        for ours, hugging_face, book in _NAMES:
            name = name.replace(hugging_face, ours).replace(book or ours, ours)
        weights[name] = tensor
    for name in [name for name in weights if ".W_query." in name]:
        parts = [name.replace("W_query", part) for part in ("W_query", "W_key", "W_value")]
        if all(part in weights and weights[part].shape == weights[name].shape for part in parts):
            weights[name.replace("W_query", "qkv")] = torch.cat([weights.pop(part) for part in parts])
    return weights


def _read_saved(cfg: Config, source: str) -> tuple[dict[str, Tensor], dict[str, Any], Path]:
    """The weights under our names, the config.json that goes with them (or {}), and their tokenizer's folder."""
    path = common.locate(source, cfg, ["config.json", "model*.safetensors", *common.TOKENIZER_FILES])
    folder = path if path.is_dir() else path.parent.parent if path.parent.name == "checkpoints" else path.parent
    about = common.read_config(folder / "config.json") if (folder / "config.json").exists() else {}
    if path.is_file():
        saved = common.load_tensors(path)
    elif about.get("model_type") == "gpt2":
        files = sorted(path.glob("model*.safetensors")) or [path / "pytorch_model.bin"]
        saved = {name: tensor for file in files for name, tensor in common.load_tensors(file).items()}
    elif "model_type" in about:
        raise UserError(f"{source} is a {about['model_type']} model, and this script is for GPT-2.")
    else:
        about, saved = common.run_settings(path, cfg.SCRIPT), common.run_weights(path)
    weights = _to_our_names(saved)
    if any(name not in weights or weights[name].ndim != 2 for name in ("tok_emb.weight", "pos_emb.weight")):
        raise UserError(f"{source} has no tok_emb and pos_emb, so it is not a GPT. Check --init-from.")
    if about.get("qkv_bias") is False:  # Our export fills in zeros, as Hugging Face's GPT-2 always has the bias.
        weights = {name: t for name, t in weights.items() if not name.endswith("qkv.bias") or t.any()}
    weights.setdefault("out_head.weight", weights["tok_emb.weight"])
    return weights, about, folder / "tokenizer" if "script" in about else folder


def read_weights(cfg: Config, source: str) -> tuple[dict[str, Tensor], common.Tokenizer]:
    """Weights and tokenizer from a run, a file or Hugging Face. Sets the model's shape in `cfg` to fit."""
    weights, about, tokenizer_folder = _read_saved(cfg, source)
    rows, width = weights["tok_emb.weight"].shape
    cfg.adopt(
        source,
        padded_vocab_size=rows,
        emb_dim=width,
        context_length=len(weights["pos_emb.weight"]),
        n_layers=len({name.split(".")[1] for name in weights if name.startswith("trf_blocks.")}),
        qkv_bias="trf_blocks.0.att.qkv.bias" in weights,
    )
    tied = torch.equal(weights["out_head.weight"], weights["tok_emb.weight"])
    if not tied or "tie_head" not in cfg.given:  # A tied head may be untied, but not the other way round.
        cfg.adopt(source, tie_head=tied)
    if heads := about.get("n_heads", about.get("n_head")):
        cfg.adopt(source, n_heads=heads)
    elif "n_heads" not in cfg.given:
        if width not in (768, 1024, 1280, 1600):
            raise UserError(f"the weights in {source} don't show how many heads they have. Give --n-heads.")
        cfg.n_heads = width // 64  # as in all four sizes of GPT-2
    if "seq_len" not in cfg.given:
        wanted = cfg.seq_len if cfg.command == "train" else about.get("seq_len", cfg.context_length)
        cfg.seq_len = min(wanted, cfg.context_length)
    if "vocab_size" not in cfg.given:
        cfg.vocab_size = min(rows, 50_257)
    return weights, common.load_tokenizer(cfg, tokenizer_folder)


def export(model: GPTModel, tokenizer: common.Tokenizer, cfg: Config) -> None:
    """Write a folder that transformers opens as its own GPT-2."""
    folder = common.export_target(cfg.to, cfg)
    weights = model.state_dict()
    if cfg.tie_head:
        del weights["out_head.weight"]
    for i in range(cfg.n_layers):
        weights.setdefault(f"trf_blocks.{i}.att.qkv.bias", torch.zeros(3 * cfg.emb_dim))
    renamed = {}
    for name, tensor in weights.items():
        for ours, hugging_face, _ in _NAMES:
            name = name.replace(ours, hugging_face)
        renamed[name] = _flip(name, tensor).contiguous().cpu()
    common.save_safetensors(folder / "model.safetensors", renamed)
    about = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "activation_function": "gelu_new"}
    sizes = dict(n_embd=cfg.emb_dim, n_head=cfg.n_heads, n_layer=cfg.n_layers, n_positions=cfg.context_length)
    options = dict(vocab_size=cfg.padded_vocab_size, tie_word_embeddings=cfg.tie_head, qkv_bias=cfg.qkv_bias)
    common.write_hugging_face_config(folder, {**about, **sizes, **options}, tokenizer)
    common.say(str(folder))


#####################################
# The command line
#####################################


def build_model(cfg: Config) -> tuple[GPTModel, common.Tokenizer]:
    """A new model, or the one in --init-from. Commands other than train default to the one in --out-dir."""
    source = common.weights_source(cfg)
    weights, tokenizer = read_weights(cfg, source) if source else ({}, common.load_tokenizer(cfg))
    cfg.stride, cfg.context_length = cfg.stride or cfg.seq_len, cfg.context_length or cfg.seq_len
    cfg.padded_vocab_size = cfg.padded_vocab_size or 64 * math.ceil(tokenizer.vocab_size / 64)  # suits GPUs
    common.check_divides(cfg, "n_heads", "emb_dim")
    if cfg.seq_len > cfg.context_length:
        raise UserError(f"--seq-len {cfg.seq_len} is more than the model's {cfg.context_length} positions. Lower it.")
    if tokenizer.vocab_size > (rows := cfg.padded_vocab_size):
        raise UserError(f"the model has {rows} tokens, too few for {cfg.tokenizer}. Check --tokenizer.")
    if cfg.command == "train":
        parameters = cfg.emb_dim * (12 * cfg.n_layers * cfg.emb_dim + rows + cfg.context_length)
        common.check_memory(cfg, parameters, cfg.seq_len * cfg.n_layers * cfg.emb_dim, dist.get_world_size())

    torch.manual_seed(cfg.seed)
    model = GPTModel(vars(cfg) | {"vocab_size": cfg.padded_vocab_size})
    if weights:
        common.load_weights(model, weights, source)
    if cfg.init_embeddings:
        saved = common.load_tensors(Path(cfg.init_embeddings))
        vectors = saved.get("weight", saved.get("embedding.weight", torch.empty(0)))
        if vectors.shape != (tokenizer.vocab_size, cfg.emb_dim):
            raise UserError(
                f"{cfg.init_embeddings} holds embeddings of shape {tuple(vectors.shape)}, and this model needs "
                f"{(tokenizer.vocab_size, cfg.emb_dim)}. Use the same --tokenizer, --vocab-size and --emb-dim."
            )
        model.tok_emb.weight.data[: len(vectors)] = vectors
    return model, tokenizer


def main() -> None:
    with common.plain_errors():
        ddp_setup()  # First of all: once ranks are connected, one that fails leaves no other waiting.
        cfg = Config.parse(__doc__)
        # DDP: RANK numbers all processes, and LOCAL_RANK those on this machine. The latter picks the GPU.
        device = common.pick_device(cfg, int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("LOCAL_WORLD_SIZE", "1")))
        model, tokenizer = build_model(cfg)
        model.to(device)
        if cfg.command == "train":
            train(model, tokenizer, cfg, device)
        elif cfg.command == "eval":
            common.say(json.dumps(evaluate_model(model, common.load_eval_tokens(cfg, tokenizer), tokenizer, cfg)))
        elif cfg.command == "sample":
            common.print_sample(cfg, tokenizer, generate, model)
        elif dist.get_rank() == 0:  # DDP: the copies are alike, so one rank exports
            export(model, tokenizer, cfg)
        dist.barrier()  # DDP: wait for rank 0 to finish writing
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
