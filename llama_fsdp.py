"""Pretrain a Llama that need not fit one device: sharded (FSDP), tensor (TP) and pipeline (PP) parallel.

    torchrun --nproc_per_node 4 llama_fsdp.py --sharding stage3
    torchrun --nproc_per_node 8 llama_fsdp.py --tensor_parallel_degree 2 --pipeline_parallel_degree 2
    torchrun --nproc_per_node 4 llama_fsdp.py paddlenlp.json --learning_rate 1e-4
    python llama_fsdp.py prepare --data books/ --to tokens/books
    python llama_fsdp.py sample --prompt "Every effort moves you"

The outline is that of gpt_ddp.py. The model knows nothing of parallelism, which is applied to it from
outside, in the lines marked FSDP, TP and PP. The ranks are arranged in a grid, the mesh. With eight:

                        PP stage 0: first layers     PP stage 1: last layers
    FSDP shard 0        ranks 0 and 1 (TP halves)    ranks 4 and 5       <- these four see the same windows
    FSDP shard 1        ranks 2 and 3                ranks 6 and 7       <- and these four see others
"""

import glob
import json
import logging
import math
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from torch.utils.checkpoint import checkpoint as recompute
from torch.utils.data import DataLoader

import common
from common import UserError, setting

#####################################
# Settings
#####################################


# fmt: off
_PRESETS: dict[str, dict[str, Any]] = {
    "llama-small": dict(split="949,50,1", n_kv_heads=4, batch_size=16, max_steps=2000, warmup_ratio=0.02),
    "finetune":    dict(split="949,50,1", seq_len=256, global_batch_size=8, batch_size=2, max_steps=100, lr=1e-4,
                        warmup_ratio=0.05, log_interval=10, eval_interval=50),
    "laptop":      dict(split="949,50,1", vocab_size=2048, emb_dim=64, n_heads=4, n_layers=2, seq_len=64,
                        max_steps=800, lr=8e-3, min_lr=0.0, warmup_ratio=0.03, lr_schedule="trapezoid",
                        eval_interval=200),
}
# fmt: on
# PaddleNLP's keys for kinds of parallelism that we don't have, with the values that mean "off".
_LACKING = {
    **dict.fromkeys(("sep_parallel_degree", "context_parallel_degree"), ("1", "0", "-1")),
    **dict.fromkeys(("expert_parallel_degree", "virtual_pp_degree"), ("1", "0", "-1")),
    "use_expert_parallel": ("false", "0"),
}


@dataclass
class _ModelSettings:
    """the model"""

    model_name_or_path: str = setting("", "a preset, or a Hugging Face config.json, folder or Hub name")
    continue_training: bool = setting(False, "load that model's weights too")
    seq_len: int = setting(1024, "tokens in a training window", fixed=True)
    context_length: int = setting(0, "positions that the model is meant for (else --seq-len)")
    padded_vocab_size: int = setting(0, "embedding rows (else the next multiple of 128)", fixed=True)
    emb_dim: int = setting(768, "width", fixed=True)
    n_layers: int = setting(12, "transformer blocks", fixed=True)
    n_heads: int = setting(12, "query heads", fixed=True)
    n_kv_heads: int = setting(0, "key and value heads (else half of --n-heads, if that is even)", fixed=True)
    head_dim: int = setting(0, "width of a head (else --emb-dim / --n-heads)", fixed=True)
    ff_dim: int = setting(0, "width of the feed-forward (else about 8/3 x --emb-dim)", fixed=True)
    tie_head: bool = setting(False, "use the token embeddings as the output head", fixed=True)
    rope_theta: float = setting(10_000.0, "base of the rotary wavelengths", fixed=True)
    rope_scaling: str = setting("", "Llama 3's rope_scaling entry, as JSON", fixed=True)
    norm_eps: float = setting(1e-5, "RMSNorm's guard against dividing by zero", fixed=True)
    drop_rate: float = setting(0.0, "dropout after attention and the feed-forward", zero=True, below=1, fixed=True)
    attention_drop_rate: float = setting(0.0, "dropout of attention weights", zero=True, below=1, fixed=True)


@dataclass
class _ParallelSettings:
    """parallelism"""

    sharding: Literal["", "none", "stage1", "stage2", "stage3"] = setting("stage3", "what FSDP splits")
    sharding_parallel_degree: int = setting(0, "shard over this many ranks, and replicate that (else over all)")
    tensor_parallel_degree: int = setting(1, "ranks that share each matrix")
    sequence_parallel: bool = setting(False, "with TP, split the norms and shortcuts along the sequence")
    pipeline_parallel_degree: int = setting(1, "stages that the layers are cut into")
    recompute: bool = setting(False, "redo each block's forward during backward, to save memory")
    no_recompute_layers: tuple[str, ...] = setting((), "except for these layers")
    bf16: bool = setting(False, "the same as --dtype bfloat16")
    fp16: bool = setting(False, "the same as --dtype float16")


@dataclass
class Config(_ParallelSettings, _ModelSettings, common.SamplingSettings, common.Settings):
    """pretraining at scale"""

    SCRIPT = "llama_fsdp"
    COMMANDS = ("train", "sample", "eval", "prepare")
    PRESETS = _PRESETS
    ALIASES = {  # PaddleNLP's names
        "output_dir": "out_dir",
        "overwrite_output_dir": "overwrite",
        "tokenizer_name_or_path": "tokenizer",
        "data_cache": "cache_dir",
        "max_seq_length": "seq_len",
        "num_hidden_layers": "n_layers",
        "hidden_dropout_prob": "drop_rate",
        "attention_probs_dropout_prob": "attention_drop_rate",
        "per_device_train_batch_size": "batch_size",
        "per_device_eval_batch_size": "eval_batch_size",
        "gradient_accumulation_steps": "accumulation_steps",
        "num_train_epochs": "epochs",
        "learning_rate": "lr",
        "min_learning_rate": "min_lr",
        "lr_scheduler_type": "lr_schedule",
        "max_grad_norm": "grad_clip",
        "logging_steps": "log_interval",
        "eval_steps": "eval_interval",
        "save_steps": "save_interval",
    }
    NO_EFFECT = (  # these pick PaddleNLP's kernels and loaders
        *("use_flash_attention", "use_fused_rms_norm", "use_fused_rope", "use_fast_layer_norm", "fp16_opt_level"),
        *("fuse_attention_qkv", "fuse_attention_ffn", "enable_linear_fused_grad_add", "recompute_granularity"),
        *("sharding_parallel_config", "pipeline_parallel_config", "tensor_parallel_config", "unified_checkpoint"),
        *("dataloader_num_workers", "distributed_dataloader", "share_folder", "data_impl", "skip_warmup"),
        *("disable_tqdm", *_LACKING),
    )

    input_dir: str = setting("", 'token files: a folder, a prefix, or a blend such as "0.7 web 0.3 books"')
    accumulation_steps: int = setting(0, "passes per rank and step; sets --global-batch-size when a run begins")
    warmup_ratio: float = setting(0.0, "warm-up as a share of the steps, if --warmup-steps is 0", zero=True, below=1)
    decay_steps: int = setting(0, "the step at which the rate reaches --min-lr (else the last)")
    do_train: bool = setting(True, "train")
    do_eval: bool = setting(True, "evaluate on the second share of --split")
    do_predict: bool = setting(False, "at the end, evaluate on the third")
    eval_batch_size: int = setting(0, "sequences per rank and pass in evaluation (else --batch-size)")
    eval_iters: int = setting(0, "global batches per evaluation (else see --eval-tokens)")
    test_iters: int = setting(0, "the same for --do-predict")
    resume_from_checkpoint: str = setting("", "a checkpoints/step_N folder (else the newest in --out-dir)")
    autotuner_benchmark: bool = setting(False, "time five steps, and save nothing")
    profile: bool = setting(False, "trace a few steps, and print where their time goes")
    to: str = setting("", "the prefix of the .bin and .idx that prepare writes")

    @classmethod
    def parse(cls, doc: str | None = None, argv: Sequence[str] | None = None) -> Self:
        cfg = super().parse(doc, argv)
        if cfg.bf16 and cfg.fp16:
            raise UserError("both --bf16 and --fp16 are on. Keep one.")
        if "dtype" not in cfg.given and {"bf16", "fp16"} & cfg.given:
            cfg.dtype = "bfloat16" if cfg.bf16 else "float16" if cfg.fp16 else "float32"
        if cfg.autotuner_benchmark:
            cfg.max_steps, cfg.log_interval, cfg.do_train, cfg.do_eval, cfg.do_predict = 5, 1, True, False, False
            cfg.stored = {}  # It has nothing to do with any run in --out-dir.
        return cfg

    @classmethod
    def default_preset(cls, given: dict[str, Any]) -> str:
        if given.get("model_name_or_path") in cls.PRESETS:
            return given["model_name_or_path"]
        return "finetune" if given.get("continue_training") else super().default_preset(given)

    @classmethod
    def _check(cls, raw: dict[str, Any]) -> dict[str, Any]:
        for key in raw.keys() & _LACKING:
            if isinstance(raw[key], list | dict) or str(raw[key]).lower() not in _LACKING[key]:
                raise UserError(f"{key} asks for a feature that this script lacks. Set it to {_LACKING[key][0]}.")
        unset = [key for key, value in raw.items() if key.endswith("_degree") and value in (-1, "-1")]
        return super()._check({key: value for key, value in raw.items() if key not in (*_LACKING, *unset)})


#####################################
# The data
#####################################


def find_sources(cfg: Config) -> list[tuple[float, dict[Path, str]]]:
    """The datasets to blend, each with its weight."""
    if not cfg.input_dir:
        return [(1.0, cfg.files)]
    if cfg.data:
        raise UserError("both --data and --input_dir are given. Keep one.")
    path = Path(cfg.input_dir).expanduser()
    is_blend = re.match(r"[-+.\de]+\s+\S", cfg.input_dir) and not any(path.parent.glob(glob.escape(path.name) + "*"))
    if not is_blend:
        files = {p: name for p, name in common.find_files(cfg, [cfg.input_dir]).items() if common.is_token_file(p)}
        if not files:
            raise UserError(f"there are no token files in {path}. Run `prepare`, or give raw text as --data.")
        return [(1.0, {p: name}) for p, name in files.items()]
    try:
        words = shlex.split(cfg.input_dir, posix=os.name != "nt")
        blend = [(float(weight), name) for weight, name in zip(words[::2], words[1::2], strict=True)]
    except ValueError:
        blend = []
    if not blend or not all(0 < weight < math.inf for weight, _ in blend):
        raise UserError(f"--input_dir {cfg.input_dir} is no path and no blend. Write e.g. \"0.7 web 0.3 'my books'\".")
    return [(weight, common.find_files(cfg, [name])) for weight, name in blend]


def split_ends(count: int, shares: list[float]) -> list[int]:
    """PaddleNLP's rule: add up the rounded parts, and then take any excess off all three ends."""
    ends = np.cumsum([round(share / sum(shares) * count) for share in [*shares, 0][:3]])
    return np.maximum(ends - (ends[-1] - count), 0).tolist()


def split_tokens(tokens: common.Tokens, cfg: Config) -> list[common.Tokens]:
    """The training, validation and test parts: by documents, or by tokens if that leaves one too small."""
    shares = [*cfg.shares, 0][:3]
    needs = [cfg.seq_len + 1, 2 * (cfg.do_eval and shares[1] > 0), 2 * cfg.do_predict]
    by_documents = np.append(0, tokens.sequence_ends)[split_ends(len(tokens.sequence_ends), shares)]
    by_tokens = np.cumsum(shares) / sum(shares) * len(tokens)
    for ends in (by_documents, by_tokens.round().astype(np.int64)):
        if (np.diff(ends, prepend=0) >= needs).all():
            if ends is not by_documents:
                common.notice(f"{tokens.name} has too few documents for --split {cfg.split}, so it is split by tokens.")
            return [tokens.cut(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]
    raise UserError(
        f"{tokens.name} has {len(tokens)} tokens, and --split {cfg.split} must leave {needs[0]} for training, "
        f"{needs[1]} for validation and {needs[2]} for testing. Add text, lower --seq-len, or change --split."
    )


class BlendedDataset:
    """An endless stream of windows from several datasets, each shuffled anew for each of its own epochs.

    Nothing here depends on --max_steps, so raising that keeps the order of earlier samples.
    """

    def __init__(self, parts: list[common.Tokens], weights: list[float], cfg: Config) -> None:
        self.tokens, self.seq_len, self.seed = common.join_tokens(parts), cfg.seq_len, cfg.seed
        self.offsets = np.cumsum([0, *map(len, parts)])
        self.sizes = [(len(part) - 1) // cfg.seq_len for part in parts]  # in windows
        self.weights = [weight / sum(weights) for weight in weights]
        self.fingerprint = common.digest(self.tokens.fingerprint, self.weights, self.sizes)
        self.taken = [0] * len(parts)  # the state of the stream, which checkpoints keep

    def next_starts(self, count: int) -> np.ndarray:
        """Where the next windows start. Each comes from the dataset that is furthest behind its weight."""
        drawn: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for slot in range(count):
            behind = [w * max(sum(self.taken), 1) - n for w, n in zip(self.weights, self.taken, strict=True)]
            source = behind.index(max(behind))
            epoch, place = divmod(self.taken[source], self.sizes[source])
            drawn.setdefault((source, epoch), []).append((slot, place))
            self.taken[source] += 1
        starts = np.empty(count, np.int64)
        for (source, epoch), pairs in drawn.items():
            slots, places = np.array(pairs).T
            windows = common.shuffled(places, self.sizes[source], self.seed + source, epoch)
            starts[slots] = self.offsets[source] + windows * self.seq_len
        return starts

    def __getitem__(self, starts: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.tokens.examples(starts, self.seq_len)


def create_datasets(cfg: Config, tokenizer: common.Tokenizer) -> tuple[BlendedDataset, common.Tokens, common.Tokens]:
    """For training, validation and testing."""
    weights, sources = zip(*find_sources(cfg), strict=True)
    train, val, test = zip(*(split_tokens(common.load_tokens(cfg, tokenizer, s), cfg) for s in sources), strict=True)
    return BlendedDataset(list(train), list(weights), cfg), common.join_tokens(val), common.join_tokens(test)


def _print_beginnings(tokenizer: common.Tokenizer, **splits: common.Tokens) -> None:
    """Token files don't say which tokenizer made them. With the wrong one, this reads as nonsense."""
    for name, tokens in splits.items():
        if len(tokens):
            common.say(f"  {name} text begins {tokenizer.decode(tokens.windows(0, min(len(tokens), 24)).tolist())!r}")


def my_share(starts: np.ndarray, batch_size: int, mesh: DeviceMesh) -> np.ndarray:
    """FSDP: this rank's windows, as (passes, batch). TP and PP ranks work together, on the same windows."""
    rank = mesh["replicate"].get_local_rank() * mesh["shard"].size() + mesh["shard"].get_local_rank()
    return common.deal(starts, data_ranks(mesh), batch_size)[rank]


def create_dataloader(dataset: Any, cfg: Config, first_step: int, mesh: DeviceMesh) -> DataLoader[Any]:
    """One item per optimizer step: this rank's inputs and targets, each (passes, batch, tokens)."""
    steps = range(first_step, cfg.max_steps)
    sampler = (my_share(dataset.next_starts(cfg.global_batch_size), cfg.batch_size, mesh) for _ in steps)
    return DataLoader(dataset, batch_size=None, sampler=sampler, pin_memory=mesh.device_type == "cuda")


#####################################
# The model
#####################################

KVCache = list[Tensor]  # When generating, a block's [keys, values] so far; empty at first.


def rotary_frequencies(cfg: Config) -> Tensor:
    """Radians per position, for each pair of a head's dimensions."""
    frequencies = 1 / cfg.rope_theta ** (torch.arange(0, cfg.head_dim, 2) / cfg.head_dim)
    if cfg.rope_scaling:  # Llama 3 stretches the long waves, keeps the short ones, and blends in between.
        s = json.loads(cfg.rope_scaling)
        turns = s["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - s["low_freq_factor"]) / (s["high_freq_factor"] - s["low_freq_factor"])).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / s["factor"])
    return frequencies


class Attention(nn.Module):
    """Grouped-query attention: several query heads share one key and value head."""

    frequencies: Tensor

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.head_dim, self.drop_rate = cfg.head_dim, cfg.attention_drop_rate
        self.q_proj = nn.Linear(cfg.emb_dim, cfg.n_heads * cfg.head_dim, bias=False)
        self.k_proj = nn.Linear(cfg.emb_dim, cfg.n_kv_heads * cfg.head_dim, bias=False)
        self.v_proj = nn.Linear(cfg.emb_dim, cfg.n_kv_heads * cfg.head_dim, bias=False)
        self.o_proj = nn.Linear(cfg.n_heads * cfg.head_dim, cfg.emb_dim, bias=False)
        self.register_buffer("frequencies", rotary_frequencies(cfg), persistent=False)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        b, t, _ = x.shape
        q, k, v = (f(x).view(b, t, -1, self.head_dim) for f in (self.q_proj, self.k_proj, self.v_proj))
        # Rotary positions: dimensions i and i + head_dim/2 form a pair, turned further at each position.
        seen = cache[0].shape[2] if cache else 0
        angles = torch.arange(seen, seen + t, device=x.device)[:, None, None] * self.frequencies
        cos, sin = angles.cos().repeat(1, 1, 2).to(q.dtype), torch.cat([-angles, angles], 2).sin().to(q.dtype)
        q, k = (torch.addcmul(y * cos, y.roll(self.head_dim // 2, 3), sin) for y in (q, k))
        q, k, v = (y.transpose(1, 2) for y in (q, k, v))  # each (b, heads, t, head_dim)
        if cache is not None:
            if cache:  # After the prompt, t is 1, and that token sees all before it.
                k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)
            cache[:] = k, v
        if x.is_cuda:  # Not all of its fused kernels can share heads, and the plain one holds all t x t weights.
            k, v = (y.repeat_interleave(q.shape[1] // y.shape[1], dim=1) for y in (k, v))
        dropout = self.drop_rate if self.training else 0.0
        context = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=t > 1, enable_gqa=True)
        return self.o_proj(context.transpose(1, 2).reshape(b, t, -1))


class FeedForward(nn.Module):
    """SwiGLU: one projection gates another."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(cfg.emb_dim, cfg.ff_dim, bias=False)
        self.up_proj = nn.Linear(cfg.emb_dim, cfg.ff_dim, bias=False)
        self.down_proj = nn.Linear(cfg.ff_dim, cfg.emb_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class TransformerBlock(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.self_attn = Attention(cfg)
        self.post_attention_layernorm = nn.RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.mlp = FeedForward(cfg)
        self.drop_shortcut = nn.Dropout(cfg.drop_rate)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.drop_shortcut(self.self_attn(self.input_layernorm(x), cache=cache))
        return x + self.drop_shortcut(self.mlp(self.post_attention_layernorm(x)))


class Llama(nn.Module):
    """With Hugging Face's names. Any part may be deleted, and the rest then runs without it."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed_tokens: Any = nn.Embedding(cfg.padded_vocab_size, cfg.emb_dim)
        self.layers = nn.ModuleDict({str(i): TransformerBlock(cfg) for i in range(cfg.n_layers)})
        self.norm: Any = nn.RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.lm_head: Any = nn.Linear(cfg.emb_dim, cfg.padded_vocab_size, bias=False)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.cfg.tie_head:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, x: Tensor, targets: Tensor | None = None, caches: list[KVCache] | None = None) -> Tensor:
        """Logits (with caches, the last position's); or, given targets, the sum of their losses."""
        x = self.embed_tokens(x) if self.embed_tokens else x
        for i, block in enumerate(self.layers.values()):
            x = block(x, caches[i] if caches else None)
        if not self.lm_head:
            return x
        x = self.norm(x[:, -1:] if caches else x)
        return self.lm_head(x) if targets is None else common.chunked_loss(x, self.lm_head.weight, targets)


def count_parameters(cfg: Config) -> int:
    """Of the whole model, worked out from its shape."""
    block = 2 * (cfg.n_heads + cfg.n_kv_heads) * cfg.head_dim + 3 * cfg.ff_dim + 2  # attention, feed-forward, norms
    return cfg.emb_dim * (cfg.n_layers * block + cfg.padded_vocab_size * (1 if cfg.tie_head else 2) + 1)


@torch.no_grad()
def generate(model: Llama, prompt: list[int], max_new_tokens: int, pick: Callable[[Tensor], int]) -> Iterator[int]:
    """Yield new tokens one by one. `pick` chooses each from its logits."""
    model.eval()
    ids, context_length = list(prompt), model.cfg.context_length
    caches: list[KVCache] = []
    for _ in range(max_new_tokens):
        if caches and len(ids) <= context_length:
            new = ids[-1:]
        else:  # Once the window slides, the cache holds traces of tokens that have left it.
            new, caches = ids[-context_length:], [[] for _ in model.layers]
        ids.append(pick(model(torch.tensor([new], device=model.norm.weight.device), caches=caches)[0, -1]))
        yield ids[-1]


#####################################
# Distributed set-up
#####################################


def distributed_setup() -> None:
    """FSDP, TP, PP: join the other ranks. torchrun tells each process who it is, in environment variables."""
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
    """FSDP, TP, PP: add up each value over all ranks. Every rank must call this, and all get the result."""
    totals = torch.tensor([float(value) for value in values], dtype=torch.float64)
    dist.all_reduce(totals)
    return totals.tolist()


def from_all_ranks(value: Any) -> list[Any]:
    """FSDP, TP, PP: every rank's value, in the order of the ranks. All must call this, and all get the list."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def from_rank_0(make: Callable[[], Any]) -> Any:
    """FSDP, TP, PP: rank 0 alone calls `make`, and all get the result."""
    return from_all_ranks(make() if dist.get_rank() == 0 else None)[0]


def whole(tensor: Tensor) -> Tensor:
    """FSDP, TP: a DTensor is a tensor of which each rank holds a piece. This puts it together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Any) -> Tensor:
    """FSDP, TP: this rank's own piece of a DTensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def data_ranks(mesh: DeviceMesh) -> int:
    """FSDP: into how many shares a global batch is cut."""
    return mesh["replicate"].size() * mesh["shard"].size()


def create_mesh(cfg: Config, device: torch.device) -> DeviceMesh:
    """FSDP, TP, PP: arrange the ranks in a grid. TP talks the most, so its ranks are neighbours."""
    # DTensor would warn, on every rank, whenever it gathers along two axes in turn. We do that on purpose.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    axes = ("pp", "replicate", "shard", "tp")
    return init_device_mesh("cuda" if device.type == "cuda" else "cpu", _mesh_shape(cfg), mesh_dim_names=axes)


def _mesh_shape(cfg: Config) -> tuple[int, int, int, int]:
    """Refuse an impossible layout, with what would work. Also settles the batch sizes that depend on it."""
    ranks, tp_size, pp_size = dist.get_world_size(), cfg.tensor_parallel_degree, cfg.pipeline_parallel_degree
    dp_size, spare = divmod(ranks, tp_size * pp_size)
    shards = 1 if cfg.sharding in ("", "none") else cfg.sharding_parallel_degree or dp_size
    if spare:
        raise UserError(
            f"TP {tp_size} x PP {pp_size} needs a multiple of {tp_size * pp_size} ranks, not {ranks}. Start that many."
        )
    if dp_size % shards:
        raise UserError(f"--sharding_parallel_degree {shards} doesn't divide {dp_size} data ranks. Use {dp_size}.")
    divisible = math.gcd(cfg.n_kv_heads, cfg.ff_dim, cfg.padded_vocab_size)
    if divisible % tp_size:
        raise UserError(
            f"--tensor_parallel_degree {tp_size} must divide {cfg.n_heads} heads, {cfg.n_kv_heads} key-value heads, "
            f"a feed-forward of {cfg.ff_dim} and a vocabulary of {cfg.padded_vocab_size}. "
            f"These work: {', '.join(str(n) for n in range(1, divisible + 1) if divisible % n == 0)}."
        )
    if cfg.sequence_parallel and cfg.seq_len % tp_size:
        raise UserError(f"--sequence_parallel needs a --seq-len that is a multiple of {tp_size}. Change it.")
    if pp_size > cfg.n_layers:
        raise UserError(
            f"{cfg.n_layers} layers can't fill {pp_size} stages. Use --pipeline_parallel_degree {cfg.n_layers} or less."
        )
    if pp_size > 1 and cfg.tie_head:
        raise UserError(
            "a tied head would be in two pipeline stages. Use --pipeline_parallel_degree 1, with sharding or TP."
        )
    if not {*cfg.no_recompute_layers} <= {*map(str, range(cfg.n_layers))}:
        raise UserError(f"--no_recompute_layers takes layers from 0 to {cfg.n_layers - 1}, with spaces between them.")

    if not cfg.global_batch_size:
        size = cfg.batch_size * cfg.accumulation_steps * dp_size
        common.fix_global_batch(cfg, size, "batch_size", "accumulation_steps")
    if pp_size > 1:  # PP: each stage needs a micro-batch to work on
        largest = max(math.ceil(cfg.global_batch_size / dp_size) // pp_size, 1)
        cfg.batch_size = cfg.batch_size if "batch_size" in cfg.given else min(cfg.batch_size, largest)
        if (passes := math.ceil(cfg.global_batch_size / (dp_size * cfg.batch_size))) < pp_size:
            raise UserError(
                f"{pp_size} pipeline stages need as many micro-batches, and there are {passes}. Use --batch-size "
                f"{largest} with a --global-batch-size of {max(cfg.global_batch_size, dp_size * pp_size)} or more."
            )
    return pp_size, dp_size // shards, shards, tp_size


def stage_of(name: str, cfg: Config) -> int:
    """PP: the stage that holds a part. The embedding is in the first, and the head in the last."""
    if name.startswith("layers."):
        return int(name.split(".")[1]) * cfg.pipeline_parallel_degree // cfg.n_layers
    return 0 if name.startswith("embed_tokens") else cfg.pipeline_parallel_degree - 1


def keep_my_stage(model: Llama, cfg: Config, stage: int) -> None:
    """PP: a stage is the model with the other stages' parts deleted."""
    for i in [i for i in model.layers if stage_of(f"layers.{i}", cfg) != stage]:
        del model.layers[i]
    for name in ("embed_tokens", "norm", "lm_head"):
        if stage_of(name, cfg) != stage:
            setattr(model, name, None)


def apply_tp(model: Llama, cfg: Config, mesh: DeviceMesh) -> None:
    """TP: split each branch's first matrices by output and its last by input, so that one sum ends it."""
    # TP: Colwise splits a layer's outputs, and Rowwise its inputs. Between the branches, each rank has all the
    # activations (Replicate); or, sequence-parallel, a slice of dimension 1, the positions (Shard(1)).
    between = Shard(1) if cfg.sequence_parallel else Replicate()
    gather = tp.PrepareModuleInput(input_layouts=(between,), desired_input_layouts=(Replicate(),))
    plan: dict[str, tp.ParallelStyle] = {"layers.*.self_attn": gather, "layers.*.mlp": gather}
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"layers.*.{name}"] = tp.ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"layers.*.{name}"] = tp.RowwiseParallel(output_layouts=between)
    # TP: the embedding and the head are split by vocabulary, and the logits stay split (see logits_loss).
    if model.embed_tokens:
        plan["embed_tokens"] = tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
    if model.lm_head:
        plan["lm_head"] = tp.ColwiseParallel(input_layouts=between, use_local_output=False)
    if cfg.sequence_parallel:
        plan |= {name: tp.SequenceParallel() for name, _ in model.named_modules() if name.endswith("norm")}
    tp.parallelize_module(model, mesh, plan)
    model.tie_weights()


def apply_fsdp(model: Llama, cfg: Config, mesh: DeviceMesh) -> None:
    """FSDP: each rank keeps a slice of every weight. A block's are gathered just before it runs."""
    precision = MixedPrecisionPolicy(getattr(torch, cfg.dtype), reduce_dtype=torch.float32)
    # FSDP: stage3 frees a block's gathered weights after forward, and gathers them again for backward.
    free_early = cfg.sharding not in ("stage1", "stage2")
    mesh = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
    for block in model.layers.values():
        fully_shard(block, mesh=mesh, reshard_after_forward=free_early, mp_policy=precision)
    fully_shard(model, mesh=mesh, reshard_after_forward=False, mp_policy=precision)  # the embedding and the head


def build_model(cfg: Config, mesh: DeviceMesh, device: torch.device, folder: Path | None) -> Llama:
    """This rank's part of the model. It is cut up first, and given memory only then."""
    if cfg.command == "train":
        mine = count_parameters(cfg) * mesh["replicate"].size() / mesh.size()
        activations = cfg.seq_len * cfg.emb_dim * (1 if cfg.recompute else cfg.n_layers)
        common.check_memory(cfg, mine, activations * data_ranks(mesh) / mesh.size(), data_ranks(mesh))
    with torch.device("meta"):  # shapes only: no rank ever holds the whole model
        model = Llama(cfg)
    keep_my_stage(model, cfg, mesh["pp"].get_local_rank())
    if mesh["tp"].size() > 1:
        apply_tp(model, cfg, mesh["tp"])
    for i, block in model.layers.items():
        if cfg.recompute and i not in cfg.no_recompute_layers:
            block.forward = partial(recompute, block.forward, use_reentrant=False)
        if cfg.compile:
            block.compile()
    if data_ranks(mesh) > 1:
        apply_fsdp(model, cfg, mesh)
    materialize(model, cfg, device, folder)
    return model


def _print_layout(model: Llama, mesh: DeviceMesh) -> None:
    layers = [*model.layers]
    parts = (
        ["embedding"] * bool(model.embed_tokens) + [f"layers {layers[0]}-{layers[-1]}"] + ["head"] * bool(model.lm_head)
    )
    held = 4e-6 * sum(local(p).numel() for p in model.parameters())
    places = "".join(
        f"{mesh[axis].get_local_rank() + 1}/{mesh[axis].size()}".rjust(9) for axis in mesh.mesh_dim_names or ()
    )
    rows = from_all_ranks(f"  {dist.get_rank():>4}{places}{held:>9,.1f} MB{2 * held:>9,.1f} MB  [{' | '.join(parts)}]")
    common.say(
        "\n".join(["  rank    stage  replica    shard TP slice     weights   optimizer  holds its part of", *rows])
    )


#####################################
# Sharded checkpoints
#####################################


def training_state(model: Llama, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """FSDP, TP, PP: everything goes by a parameter's name, and so means the same in every layout."""
    for p in model.parameters():
        if not optimizer.state[p]:  # Loading fills in tensors that exist, and AdamW makes its own late.
            step = torch.zeros((), device=p.device)
            optimizer.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
    parameters = dict(model.named_parameters())
    return {"model": parameters, "optimizer": {name: optimizer.state[p] for name, p in parameters.items()}}


def save_checkpoint(run: common.Run, state: dict[str, Any], **more: Any) -> None:
    """FSDP, TP, PP: each rank writes its pieces into step_N/. Then rank 0 writes step_N.pt, which makes them count."""
    broken = sum(not local(p).isfinite().all() for p in state["model"].values())
    run.check_finite(sum_over_ranks(broken) == [0])
    folder = run.folder / "checkpoints" / f"step_{run.step:08d}"
    if dist.get_rank() == 0:  # We may have gone back from a damaged checkpoint of this step.
        folder.with_suffix(".pt").unlink(missing_ok=True)
        (folder / ".metadata").unlink(missing_ok=True)
    dist.barrier()
    try:
        dcp.save(state, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"cannot write {folder}: {cause}. Check the disk's free space.") from None
    mine = [f"__{dist.get_rank()}_0.distcp"] + [".metadata"] * (dist.get_rank() == 0)
    by_rank = from_all_ranks({name: common.file_digest(folder / name) for name in mine})
    hashes = {name: value for part in by_rank for name, value in part.items()}
    shared_disk = all((folder / name).exists() for name in hashes)
    run.save({}, None, shards=hashes, shared_disk=shared_disk, **more)
    kept = from_rank_0(lambda: [path.stem for path in common.checkpoints(run.folder)])
    for old in folder.parent.glob("step_" + "[0-9]" * 8):
        if old.name not in kept:
            shutil.rmtree(old, ignore_errors=True)  # Another rank may be doing the same.


def _read_whole_checkpoint(path: Path) -> dict[str, Any] | None:
    """None if step_N.pt or one of its shards is damaged."""
    if not (saved := common.read_checkpoint(path)):
        return None
    folder = path.with_suffix("")
    for name, expected in saved["shards"].items():
        if (folder / name).exists():
            if common.file_digest(folder / name) != expected:
                return None
        elif saved["shared_disk"]:  # Otherwise it is on another machine, and load_shards says so.
            return None
    return saved | {"folder": str(folder)}


def _find_checkpoint(cfg: Config, run_folder: Path) -> dict[str, Any]:
    """The run's newest, or the one in --resume_from_checkpoint until the run has gone on from that."""
    named = cfg.resume_from_checkpoint
    newest = common.newest_checkpoint(run_folder, _read_whole_checkpoint)
    if named.lower() in ("", "true", "false") or newest.get("resumed_from") == named:
        return newest
    if not (saved := _read_whole_checkpoint(Path(named).resolve().with_suffix(".pt"))):
        raise UserError(f"{named} is not a whole checkpoint. Name a step_N folder, with its step_N.pt beside it.")
    if newest and Path(newest["folder"]).resolve() != Path(saved["folder"]):
        raise UserError(
            f"{run_folder} has got to step {newest['step']}, which starting from {named} would lose. "
            "Choose another --out-dir, or drop --resume_from_checkpoint."
        )
    return saved


def load_shards(state: dict[str, Any], saved: dict[str, Any]) -> None:
    """FSDP, TP, PP: each rank reads the pieces that it needs now, whichever ranks wrote them."""
    folder = Path(saved["folder"])
    if any(from_all_ranks([name for name in saved["shards"] if not (folder / name).exists()])):
        raise UserError(
            f"the files of {folder} are spread over machines that share no disk. "
            "Copy that folder's files (.metadata too) from every machine to every other, and run again."
        )
    dcp.load(state, checkpoint_id=folder)


#####################################
# Training
#####################################


class Passes:
    """Runs a step's micro-batches forward, and in training backward. Returns this rank's share of the loss sum."""

    def __init__(self, model: Llama, cfg: Config, mesh: DeviceMesh, device: torch.device) -> None:
        self.model, self.cfg, self.mesh, self.device = model, cfg, mesh, device
        self.split_logits = mesh["tp"].size() > 1
        self.weight = 1.0  # of the loss, in backward
        self.schedules: dict[Any, Any] = {}

    def logits_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        # TP: under loss_parallel, ranks exchange a few numbers per token, and not their parts of the logits.
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        return whole(loss) * self.weight

    def __call__(self, inputs: Tensor, targets: Tensor, weight: float = 1.0) -> Tensor:
        self.weight = weight
        inputs, targets = inputs.to(self.device, non_blocking=True), targets.to(self.device, non_blocking=True)
        with tp.loss_parallel() if self.split_logits else nullcontext():
            losses = self._pipelined(inputs, targets) if self.mesh["pp"].size() > 1 else self._in_turn(inputs, targets)
        # TP ranks all have the same loss, and of the PP stages only the last has one. Count it once.
        total = sum((loss.detach() for loss in losses), torch.zeros((), device=self.device))
        return total / weight if self.mesh["tp"].get_local_rank() == 0 else torch.zeros_like(total)

    def _in_turn(self, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        model, sharding, losses = self.model, self.cfg.sharding, []
        for i, (x, y) in enumerate(zip(inputs, targets, strict=True), start=1):
            if isinstance(model, FSDPModule):
                last = i == len(inputs)
                # FSDP: stage1 piles up whole gradients until the last pass. The others scatter them after each.
                model.set_requires_gradient_sync(last or sharding != "stage1")
                model.set_requires_all_reduce(last)  # among replicas
                model.set_reshard_after_backward(last or sharding not in ("stage1", "stage2"))
            with torch.profiler.record_function("forward"), common.autocast(self.cfg, self.device):
                loss = self.logits_loss(model(x), y) if self.split_logits else model(x, y) * self.weight
            if model.training:
                loss.backward()
            losses.append(loss)
        return losses

    def _pipelined(self, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        """PP: with 1F1B, each stage alternates one forward and one backward, so few activations pile up."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        pp, training = self.mesh["pp"], self.model.training
        if (key := (training, inputs.shape)) not in self.schedules:  # A stage's buffers have fixed shapes.
            stage = PipelineStage(self.model, pp.get_local_rank(), pp.size(), self.device, group=pp.get_group())
            kind = Schedule1F1B if training else ScheduleGPipe
            self.schedules[key] = kind(stage, len(inputs), self.logits_loss, scale_grads=False)
        run = self.schedules[key].step if training else self.schedules[key].eval
        # PP: only the first stage takes the inputs, and only the last the targets. The schedule cuts both up.
        first = [inputs.flatten(0, 1)] if self.model.embed_tokens else []
        last = targets.flatten(0, 1) if self.model.lm_head else None
        losses: list[Tensor] = []
        with common.autocast(self.cfg, self.device):
            run(*first, target=last, losses=losses, return_outputs=False)
        return losses


def gradient_norm(optimizer: torch.optim.Optimizer, mesh: DeviceMesh) -> Tensor:
    """The norm of all gradients of the whole model, wherever their pieces are."""
    # TP: the norms' weights may be on another mesh than the matrices, so each group is measured by itself.
    groups = [[p.grad for p in group["params"]] for group in optimizer.param_groups]
    squares = torch.stack([whole(nn.utils.get_total_norm(grads, foreach=True)) for grads in groups]).square().sum()
    if mesh["pp"].size() > 1:
        dist.all_reduce(squares, group=mesh["pp"].get_group())  # PP: each stage has only its own layers
    return squares.sqrt()


@torch.no_grad()
def evaluate_model(
    passes: Passes, tokens: common.Tokens, tokenizer: common.Tokenizer, limit: float = math.inf
) -> dict[str, Any]:
    """Score each token once, or an evenly spaced `limit` of them."""
    cfg, mesh = passes.cfg, passes.mesh
    passes.model.eval()
    starts = cfg.seq_len * common.held_out(math.ceil(max(len(tokens) - 1, 0) / cfg.seq_len), limit / cfg.seq_len)
    counts_here = mesh["tp"].get_local_rank() == mesh["pp"].get_local_rank() == 0  # TP, PP: count each token once
    loss_sum, n_tokens, n_bytes = 0.0, 0, 0
    for batch in my_share(starts, cfg.eval_batch_size or cfg.batch_size, mesh):
        inputs, targets = tokens.examples(batch[None], cfg.seq_len)
        loss_sum += passes(inputs, targets).item()
        n_tokens += int((targets != common.IGNORE).sum()) * counts_here
        n_bytes += tokenizer.count_bytes(targets) * counts_here
    if isinstance(passes.model, FSDPModule):  # FSDP: no backward has come to free what forward gathered
        for module in [passes.model, *passes.model.layers.values()]:
            module.reshard()  # type: ignore[operator]
    return common.scores(*sum_over_ranks(loss_sum, n_tokens, n_bytes))  # FSDP: each data rank has scored its share


def train(start: Path | None, tokenizer: common.Tokenizer, cfg: Config, device: torch.device, mesh: DeviceMesh) -> None:
    """`start` is the folder of the weights to start from, if any."""
    dataset, val_tokens, test_tokens = create_datasets(cfg, tokenizer)
    run = common.Run(cfg, tokenizer, dataset.fingerprint, sum(dataset.sizes) / cfg.global_batch_size)
    run.dry = cfg.autotuner_benchmark or not cfg.do_train
    cfg.warmup_steps = cfg.warmup_steps or round(cfg.warmup_ratio * cfg.max_steps)
    common.check_ranks_agree(from_all_ranks(run.must_agree))  # FSDP, TP, PP: before any rank builds its part

    model, parameters = build_model(cfg, mesh, device, None if cfg.stored else start), count_parameters(cfg)
    optimizer, passes = common.adamw(cfg, model.parameters()), Passes(model, cfg, mesh, device)
    loss_scale = 2.0**15 if cfg.dtype == "float16" else 1.0  # keeps small float16 gradients above 0
    # FSDP, TP, PP: rank 0 picks the checkpoint, so that all read their pieces of the same one.
    checkpoint = {} if cfg.autotuner_benchmark else from_rank_0(lambda: run.open(partial(_find_checkpoint, cfg)))
    if checkpoint:
        load_shards(training_state(model, optimizer), checkpoint)
        dataset.taken, loss_scale = checkpoint["taken"], checkpoint["loss_scale"] if cfg.dtype == "float16" else 1.0

    def train_step(inputs: Tensor, targets: Tensor, tokens_in_batch: int, lr: float) -> Tensor:
        nonlocal loss_scale
        model.zero_grad()
        # FSDP divides by the number of data ranks; we want the mean over the global batch's tokens.
        loss_sum = passes(inputs, targets, weight=loss_scale * data_ranks(mesh) / tokens_in_batch)
        norm = gradient_norm(optimizer, mesh) / loss_scale
        clipping = ((cfg.grad_clip or math.inf) / (norm + 1e-6)).clamp(max=1)
        factor = clipping / loss_scale
        if cfg.dtype == "float16":  # The norm is global, so all ranks skip an overflow together.
            if not norm.isfinite():
                loss_scale /= 2
                return loss_sum
            loss_scale *= 2 if run.step % 2000 == 0 else 1
        for p in model.parameters():
            local(p.grad).mul_(factor)
        common.set_lr(optimizer, lr)
        optimizer.step()  # FSDP, TP, PP: each rank updates the pieces that it holds
        return loss_sum

    flops = 6 * parameters + 12 * cfg.n_layers * cfg.n_heads * cfg.head_dim * cfg.seq_len
    flops -= 0 if cfg.tie_head else 6 * cfg.padded_vocab_size * cfg.emb_dim  # looking up costs nothing
    run.start(checkpoint, device, mesh.size(), parameters, common.describe_data(cfg, dataset.tokens, val_tokens), flops)
    _print_layout(model, mesh)
    _print_beginnings(tokenizer, training=dataset.tokens, validation=val_tokens, test=test_tokens)
    tokens_in_batch = cfg.global_batch_size * cfg.seq_len
    eval_limit = cfg.eval_iters * tokens_in_batch or cfg.eval_tokens
    # TP: ranks that hold the same activations must drop the same ones. All others need their own masks.
    dropout_rank = dist.get_rank() // (1 if cfg.sequence_parallel else mesh["tp"].size())
    run.last_step = run.last_step if cfg.do_train else run.step

    for inputs, targets in run.steps(create_dataloader(dataset, cfg, run.step, mesh)):
        model.train()
        common.seed_step(cfg.seed, run.step, dropout_rank)
        lr = common.learning_rate(cfg, run.step, cfg.decay_steps)
        loss_sum = train_step(inputs, targets, tokens_in_batch, lr)
        run.tokens_seen += tokens_in_batch
        stopping = sum_over_ranks(run.wants_to_stop)[0] > 0  # FSDP, TP, PP: all stop if one is told to

        if run.due(cfg.log_interval):
            run.log_train(sum_over_ranks(loss_sum)[0] / tokens_in_batch, lr)  # FSDP: the whole batch's loss
        if run.due(cfg.eval_interval) and cfg.do_eval:
            with run.paused():
                run.log_eval(evaluate_model(passes, val_tokens, tokenizer, eval_limit))
        if (run.due(cfg.save_interval) or stopping) and not run.dry:
            with run.paused():
                more = dict(taken=dataset.taken, loss_scale=loss_scale, resumed_from=cfg.resume_from_checkpoint)
                save_checkpoint(run, training_state(model, optimizer), **more)
        if stopping:
            break

    if cfg.do_train and not run.is_over:
        run.finish(None)
        return
    final, test = {}, {}
    if cfg.do_eval:
        final = evaluate_model(passes, val_tokens, tokenizer, cfg.eval_iters * tokens_in_batch or 16 * cfg.eval_tokens)
    if cfg.do_predict:
        test = evaluate_model(passes, test_tokens, tokenizer, cfg.test_iters * tokens_in_batch or 16 * cfg.eval_tokens)
        common.say(f"test {common.describe(test)}")
    if not run.dry:
        export(model, tokenizer, cfg, mesh)  # FSDP, TP, PP: all ranks take part, as each holds only pieces
    run.finish(final, **({"test_loss": test["loss"], "test_bpb": test["bits_per_byte"]} if test else {}))


#####################################
# Weights in and out
#####################################

_HUGGING_FACE_KEYS = {
    "padded_vocab_size": "vocab_size",
    "emb_dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ff_dim": "intermediate_size",
    "tie_head": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "context_length": "max_position_embeddings",
}


def _hugging_face_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"


def _shape_from_hugging_face(about: dict[str, Any], source: str) -> dict[str, Any]:
    rope = about.get("rope_parameters") or about.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    plain = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    found = plain | {"model_type": None} | about | {"rope_type": "default" if kind == "llama3" else kind}
    for key, ours in (plain | {"rope_type": "default"}).items():
        if found[key] != ours:
            raise UserError(f"{source} has {key} {found[key]}, which this script lacks. Choose a plain Llama.")
    defaults = {"rope_theta": 10_000.0, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "head_dim": 0}
    defaults |= {"num_key_value_heads": about.get("num_attention_heads", 0), "tie_word_embeddings": False}
    about = defaults | {key: value for key, value in (about | rope).items() if value is not None}
    if missing := [key for key in _HUGGING_FACE_KEYS.values() if key not in about]:
        raise UserError(f"the config of {source} lacks {', '.join(missing)}. Add that.")
    scaling = json.dumps({key: rope[key] for key in sorted(rope) if key != "rope_theta"}) if kind == "llama3" else ""
    shape = {ours: about[theirs] for ours, theirs in _HUGGING_FACE_KEYS.items() if ours != "head_dim" or about[ours]}
    return shape | {"rope_scaling": scaling}


def read_model_config(cfg: Config) -> tuple[Path | None, common.Tokenizer]:
    """Settle the model's shape in `cfg`. Returns the folder of the weights to start from, and the tokenizer."""
    named = cfg.model_name_or_path if cfg.model_name_or_path not in cfg.PRESETS else ""
    if cfg.command != "train" and "out_dir" in cfg.given and common.checkpoints(Path(cfg.out_dir)):
        named = ""  # One config serves train and sample. It then means the run, not the model that it began from.
    source = named if named and not cfg.init_from else common.weights_source(cfg)
    with_weights = bool(cfg.continue_training or cfg.init_from or cfg.command != "train")
    if with_weights and not source:
        raise UserError("--continue_training needs weights. Name them with --model_name_or_path.")
    folder = beside = None
    if source:
        weight_files = ["model*.safetensors"] if with_weights and not cfg.stored else []
        path = common.locate(source, cfg, ["config.json", *common.TOKENIZER_FILES, *weight_files])
        folder = beside = path if path.is_dir() else path.parent
        about = common.read_config(path / "config.json" if path.is_dir() else path)
        if "script" in about:
            about, beside = common.run_settings(folder, cfg.SCRIPT), folder / "tokenizer"
            shape = {name: about[name] for name in [*_HUGGING_FACE_KEYS, "rope_scaling"]}
        else:
            shape = _shape_from_hugging_face(about, source)
        # Flags reshape a new model freely. Weights allow only fewer layers, and another context.
        free = {"n_layers", "context_length"} if with_weights else set(shape)
        cfg.adopt(source, **{name: value for name, value in shape.items() if name not in free & cfg.given})
        if "seq_len" not in cfg.given:
            cfg.seq_len = min(cfg.seq_len if cfg.command == "train" else about.get("seq_len", 1024), cfg.context_length)
        if "vocab_size" not in cfg.given:
            cfg.vocab_size = min(max(cfg.padded_vocab_size, 257), 50_257)
    elif cfg.input_dir and "vocab_size" not in cfg.given:
        cfg.vocab_size = 0  # Ready token files use the whole vocabulary, whatever the preset's.
    tokenizer = common.load_tokenizer(cfg, beside)

    if not with_weights:  # A multiple of 128 suits GPUs, and splits evenly under TP.
        cfg.padded_vocab_size = 128 * math.ceil(max(cfg.padded_vocab_size, tokenizer.vocab_size) / 128)
    elif tokenizer.vocab_size > cfg.padded_vocab_size:
        raise UserError(f"{source} has {cfg.padded_vocab_size} tokens, too few for {cfg.tokenizer}. Check --tokenizer.")
    if not cfg.head_dim:
        common.check_divides(cfg, "n_heads", "emb_dim")
    cfg.head_dim = cfg.head_dim or cfg.emb_dim // cfg.n_heads
    cfg.n_kv_heads = cfg.n_kv_heads or cfg.n_heads // math.gcd(cfg.n_heads, 2)
    cfg.ff_dim = cfg.ff_dim or 64 * math.ceil(cfg.emb_dim / 24)
    cfg.context_length = max(cfg.context_length, cfg.seq_len)
    common.check_divides(cfg, "n_kv_heads", "n_heads")
    if cfg.head_dim % 2:
        raise UserError(
            f"rotary positions need heads of even width, not {cfg.head_dim}. Change --emb-dim or --n-heads."
        )
    return folder if with_weights else None, tokenizer


def _initial_weight(name: str, shape: torch.Size, cfg: Config, files: list[Path]) -> Tensor:
    """One whole tensor, from `files` or drawn by its name: the same however the model is split."""
    for path in files:
        for saved in common.load_tensors(path, only=_hugging_face_name(name)).values():
            if saved.shape != shape:
                raise UserError(
                    f"{name} is {tuple(saved.shape)} in {path} and {tuple(shape)} in the model. Check its config."
                )
            return saved.float()
    if files:
        raise UserError(f"{files[0].parent} has no tensor {name}. Check its files, and --num_hidden_layers.")
    if len(shape) == 1:
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(int(common.digest(cfg.seed, name)[:15], 16))
    return torch.empty(shape).normal_(std=0.02, generator=generator)


@torch.no_grad()
def materialize(model: Llama, cfg: Config, device: torch.device, folder: Path | None) -> None:
    """FSDP, TP: give memory to this rank's pieces only, and fill them in one tensor at a time."""
    model.to_empty(device=device)
    model.tie_weights()
    for buffer in model.buffers():
        buffer.copy_(rotary_frequencies(cfg))
    if folder and common.checkpoints(folder) and not (folder / "summary.json").exists():  # an unfinished run
        saved = from_rank_0(lambda: common.newest_checkpoint(folder, _read_whole_checkpoint))
        load_shards({"model": dict(model.named_parameters())}, saved)
        return
    files = sorted([*folder.glob("model*.safetensors"), *folder.glob("model/model*.safetensors")]) if folder else []
    if folder and not files:
        raise UserError(f"{folder} has no model.safetensors. Save the weights in that format.")
    for name, p in model.named_parameters():
        weight = _initial_weight(name, p.shape, cfg, files).to(device)
        if isinstance(p, DTensor):  # Every rank has made the same tensor, so it only needs to be cut.
            weight = distribute_tensor(weight, p.device_mesh, p.placements, src_data_rank=None)
        p.copy_(weight)


@torch.no_grad()
def export(model: Llama, tokenizer: common.Tokenizer, cfg: Config, mesh: DeviceMesh) -> None:
    """Write a Hugging Face folder. Rank 0 receives the tensors one by one, and holds about 128 MiB of them."""
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in Llama(cfg).named_parameters()}
    groups: list[list[str]] = [[]]
    for name in shapes:
        if sum(4 * shapes[held].numel() for held in groups[-1]) > 2**27:
            groups.append([])
        groups[-1].append(name)

    folder, mine, index = Path(cfg.out_dir, "model"), dict(model.named_parameters()), {}
    for number, names in enumerate(groups, start=1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
        tensors = {}
        for name in names:
            # FSDP, TP: gather the pieces. PP: the stage that has the tensor sends it to the others.
            tensor = whole(mine[name]) if name in mine else torch.empty(shapes[name], device=mesh.device_type)
            if mesh["pp"].size() > 1:
                dist.broadcast(tensor, group=mesh["pp"].get_group(), group_src=stage_of(name, cfg))
            if dist.get_rank() == 0:
                tensors[_hugging_face_name(name)], index[_hugging_face_name(name)] = tensor.cpu(), file
        if dist.get_rank() == 0:
            common.save_safetensors(folder / file, tensors)
    if dist.get_rank() == 0:
        if len(groups) > 1:
            common.write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": index})
        about = {theirs: getattr(cfg, ours) for ours, theirs in _HUGGING_FACE_KEYS.items()}
        about |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        about |= {"rope_scaling": json.loads(cfg.rope_scaling or "null")}
        common.write_hugging_face_config(folder, about, tokenizer)


#####################################
# The command line
#####################################


def prepare(cfg: Config) -> None:
    """Tokenise --data into files that Megatron and PaddleNLP read too."""
    if not cfg.to or not cfg.data or any(map(common.is_token_file, cfg.files)):
        raise UserError("prepare turns text into tokens. Give the text as --data, and a prefix as --to.")
    prefix = Path(cfg.to.removesuffix(".bin")).expanduser()
    common.export_target(f"{prefix}.bin", cfg)
    cfg.vocab_size = cfg.vocab_size if "vocab_size" in cfg.given else 0  # not the preset's cut-down vocabulary
    for what, count in common.write_token_file(prefix, cfg.files, cfg, common.load_tokenizer(cfg))["skipped"].items():
        common.notice(f"skipped {count:,} {what}.")
    tokens = common.read_token_file(Path(f"{prefix}.bin"))
    counts = f"{len(tokens):,} tokens ({cfg.tokenizer}) in {len(tokens.document_ends):,} documents"
    common.say(f"{prefix}.bin, {prefix}.idx: {counts}")


def main() -> None:
    with common.plain_errors():
        distributed_setup()  # First of all: once ranks are connected, one that fails leaves no other waiting.
        cfg = Config.parse(__doc__)
        # FSDP, TP, PP: RANK numbers all processes, and LOCAL_RANK those on this machine. The latter picks the GPU.
        local_rank, local_size = int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
        device = common.pick_device(cfg, local_rank, local_size, spare_memory=dist.get_world_size() > 1)
        if cfg.command in ("prepare", "sample") and dist.get_world_size() > 1:
            raise UserError(f"{cfg.command} is a job for one process. Run it with plain python.")
        if cfg.command == "prepare":
            prepare(cfg)
        else:
            folder, tokenizer = read_model_config(cfg)
            cfg.compile = cfg.command == "train" and common.can_compile(cfg, device)
            mesh = create_mesh(cfg, device)
            if cfg.command == "train":
                train(folder, tokenizer, cfg, device, mesh)
            elif cfg.command == "sample":
                common.print_sample(cfg, tokenizer, generate, build_model(cfg, mesh, device, folder))
            else:
                passes = Passes(build_model(cfg, mesh, device, folder), cfg, mesh, device)
                common.say(json.dumps(evaluate_model(passes, common.load_eval_tokens(cfg, tokenizer), tokenizer)))
        dist.barrier()  # FSDP, TP, PP: wait for rank 0 to finish writing
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
