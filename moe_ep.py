"""Pretrain a mixture of experts, whose experts are spread over the ranks: expert parallelism (EP).

    torchrun --nproc_per_node 4 moe_ep.py
    torchrun --nproc_per_node 4 moe_ep.py --family deepseek_v3 --n-layers 4 \\
        --pipeline_parallel_degree 2 --pipeline_parallel_config use_dualpipev
    python moe_ep.py sample --prompt "Every effort moves you"
    python moe_ep.py export --to my-moe            # a folder for transformers

The outline is that of llama_fsdp.py. The model knows nothing of parallelism, which is applied to it from
outside, in the lines marked EP, FSDP and PP. A first reading can stop at the appendix. With four ranks:

                      rank 0      rank 1      rank 2      rank 3
    windows           0-7         8-15        16-23       24-31      <- as ever, each rank reads its own
    experts           0, 1        2, 3        4, 5        6, 7       <- EP: tokens travel to these, and back
    other weights     1st quarter 2nd         3rd         4th        <- FSDP: these travel to the tokens
"""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint as recompute
from torch.utils.data import DataLoader

import common
from common import UserError, setting

#####################################
# Settings
#####################################


@dataclass(frozen=True)
class _Traits:
    """How a family's blocks differ from Mixtral's. The appendix has its names for settings and tensors."""

    qkv_bias: bool = False
    qk_norm: bool = False
    latent_attention: bool = False
    gates_shared_expert: bool = False  # a sigmoid weighs the shared expert's output
    biased_router: bool = False  # sigmoid scores, and a bias that balances the experts
    group_judged_by: int = 1  # a group of experts is as good as its best so many


_FAMILIES = {
    "mixtral": _Traits(),
    "qwen2_moe": _Traits(qkv_bias=True, gates_shared_expert=True),
    "qwen3_moe": _Traits(qk_norm=True),
    "deepseek_v2": _Traits(latent_attention=True),
    "deepseek_v3": _Traits(latent_attention=True, biased_router=True, group_judged_by=2),
}
_ONLY_IN_THE_LLAMA = (
    "tensor_parallel_degree",
    "sequence_parallel",
    "sep_parallel_degree",
    "context_parallel_degree",
    "virtual_pp_degree",
)


@dataclass
class _ExpertSettings:
    """the experts"""

    n_experts: int = setting(16, "experts in a block", fixed=True)
    experts_per_token: int = setting(2, "how many of them a token goes through", fixed=True)
    expert_dim: int = setting(0, "width of an expert (else --emb-dim)", fixed=True)
    shared_expert_dim: int = setting(0, "Qwen2, DeepSeek: width of the expert for all (else --expert-dim)", fixed=True)
    n_dense_layers: int = setting(0, "first blocks, which have a plain feed-forward", zero=True, fixed=True)
    normalize_gates: bool | None = setting(None, "scale a token's gates to a sum of 1 (else if it can)", fixed=True)
    gate_scale: float = setting(1.0, "DeepSeek: then multiply them by this", fixed=True)
    n_expert_groups: int = setting(1, "DeepSeek: groups that the experts form", fixed=True)
    groups_per_token: int = setting(0, "DeepSeek: groups that a token may choose from (else all)", fixed=True)
    aux_loss_coef: float = setting(1e-3, "weight of each block's balancing loss; 0 turns it off", zero=True)
    bias_update_rate: float = setting(1e-3, "DeepSeek-V3: how far a router's bias moves in a step", zero=True)


@dataclass
class _ModelSettings:
    """the rest of the model"""

    family: Literal["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3"] = setting(
        "qwen3_moe", "whose architecture it is", fixed=True
    )
    context_length: int = setting(0, "positions that the model is meant for (else --seq-len)")
    padded_vocab_size: int = setting(0, "embedding rows (else the next multiple of 128)", fixed=True)
    emb_dim: int = setting(768, "width", fixed=True)
    n_layers: int = setting(12, "transformer blocks", fixed=True)
    n_heads: int = setting(12, "query heads", fixed=True)
    n_kv_heads: int = setting(0, "key and value heads (else half of --n-heads, if that is even)", fixed=True)
    head_dim: int = setting(0, "width of a head (else --emb-dim / --n-heads)", fixed=True)
    ff_dim: int = setting(0, "width of a plain feed-forward (else that of a token's experts together)", fixed=True)
    tie_head: bool = setting(False, "use the token embeddings as the output head", fixed=True)
    rope_theta: float = setting(10_000.0, "base of the rotary wavelengths", fixed=True)
    rope_scaling: str = setting("", "a rope_scaling entry for YaRN, as JSON", fixed=True)
    norm_eps: float = setting(1e-6, "RMSNorm's guard against dividing by zero", fixed=True)
    drop_rate: float = setting(0.0, "dropout after attention and the feed-forward", zero=True, below=1, fixed=True)
    attention_drop_rate: float = setting(0.0, "dropout of attention weights", zero=True, below=1, fixed=True)
    kv_latent_dim: int = setting(0, "DeepSeek: width of the keys' and values' source (else --emb-dim / 2)", fixed=True)
    q_latent_dim: int = setting(0, "DeepSeek: the same for queries (else they come from the input)", fixed=True)
    rope_head_dim: int = setting(0, "DeepSeek: a head's extra width for positions (else about half)", fixed=True)
    v_head_dim: int = setting(0, "DeepSeek: width of a head's values (else --head-dim)", fixed=True)


@dataclass
class _ParallelSettings:
    """parallelism"""

    expert_parallel_degree: int = setting(0, "ranks that share out the experts (else the most that can)", machine=True)
    use_expert_parallel: bool = setting(True, "without it, that degree is 1 unless given", machine=True)
    sharding: Literal["", "none", "stage1", "stage2", "stage3"] = setting("stage3", "what FSDP splits", machine=True)
    sharding_parallel_degree: int = setting(0, "shard over so many ranks, and replicate that (else all)", machine=True)
    pipeline_parallel_degree: int = setting(1, "ranks that the layers are shared out among", machine=True)
    pipeline_parallel_config: str = setting("", "use_dualpipev: that schedule in place of 1F1B", machine=True)
    recompute: bool = setting(False, "redo each block's forward during backward, to save memory", machine=True)
    no_recompute_layers: tuple[str, ...] = setting((), "except for these layers", machine=True)


@dataclass
class Config(_ParallelSettings, _ModelSettings, _ExpertSettings, common.PretrainingSettings):
    # common.PretrainingSettings adds --seq-len, the data, the schedule, and PaddleNLP's names for them all.
    # On a CPU, the `laptop` preset in the appendix makes it 2 layers of 64, each with 8 experts.
    SCRIPT = "moe_ep"
    COMMANDS = ("train", "sample", "eval", "export", "prepare")
    FILES = (r"experts\.png",)
    MODEL_TYPES = tuple(_FAMILIES)
    LACKING = dict.fromkeys(_ONLY_IN_THE_LLAMA, "llama_fsdp.py has it, for dense models.")

    @property
    def _traits(self) -> _Traits:
        return _FAMILIES[self.family]

    @property
    def _dualpipev(self) -> bool:
        return "use_dualpipev" in self.pipeline_parallel_config and self.pipeline_parallel_degree > 1

    def settle(self) -> None:
        super().settle()
        _work_out_the_rest(self)


#####################################
# The data
#####################################


def _create_dataloader(dataset: Any, cfg: Config, first_step: int, layout: "_Layout") -> DataLoader[Any]:
    """One item per optimizer step: this rank's inputs and targets, each (passes, batch, tokens)."""
    # Every rank draws the same global batch from the blend, and then takes its own share.
    batches = (dataset.next_starts(cfg.global_batch_size) for _ in range(first_step, cfg.max_steps))
    sampler = (layout.my_share(starts, cfg.batch_size) for starts in batches)
    return DataLoader(dataset, batch_size=None, sampler=sampler, pin_memory=layout.device.type == "cuda")


#####################################
# The model
#####################################

_Cache = list[Tensor]  # When generating, what a block's attention keeps of the tokens so far; empty at first.
_LATENT_NORM_EPS = 1e-6  # in DeepSeek's two inner norms, whatever the config says
_KERNEL_ALIGNMENT = 16  # bytes: grouped_mm takes only rows that are a multiple of this long


class FeedForward(nn.Module):
    """SwiGLU, as in the Llama: one projection gates another."""

    def __init__(self, emb_dim: int, ff_dim: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(emb_dim, ff_dim, bias=False)
        self.up_proj = nn.Linear(emb_dim, ff_dim, bias=False)
        self.down_proj = nn.Linear(ff_dim, emb_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Router(nn.Module):
    """Scores all experts for each token, and chooses the best few."""

    e_score_correction_bias: Tensor
    load: Tensor

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.weight = nn.Parameter(torch.empty(cfg.n_experts, cfg.emb_dim))
        # The tokens that this rank has sent to each expert in this step.
        self.register_buffer("load", torch.zeros(cfg.n_experts, dtype=torch.int64), persistent=False)
        if cfg._traits.biased_router:
            self.register_buffer("e_score_correction_bias", torch.zeros(cfg.n_experts))

    def forward(self, x: Tensor, loss_weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The chosen experts, and the gates that weigh their outputs: each (tokens, experts_per_token)."""
        cfg = self.cfg
        with torch.autocast(x.device.type, enabled=False):  # In half precision, close scores would tie.
            logits = F.linear(x.float(), self.weight.float())  # (tokens, n_experts)
        if cfg._traits.biased_router:  # The bias sways the choice, and not the gates.
            scores = logits.sigmoid()
            ranking = scores.detach() + self.e_score_correction_bias
        else:
            scores = logits.softmax(dim=-1)
            ranking = scores.detach()
        if cfg.groups_per_token < cfg.n_expert_groups:
            ranking = self._keep_best_groups(ranking)

        chosen = ranking.topk(cfg.experts_per_token).indices
        gates = scores.gather(1, chosen)  # A choice has no gradient. The router learns through the gates.
        if cfg.normalize_gates:
            gates = _as_shares(gates)
        if loss_weights is not None:
            counts = _count(chosen.view(len(loss_weights), -1), cfg.n_experts)  # (batch, n_experts)
            is_real = loss_weights.any(dim=1, keepdim=True)  # Padding comes in whole windows.
            self.load += (counts * is_real).sum(dim=0)  # --recompute counts all twice, which changes no share
            gates = _AlsoMinimize.apply(gates, self._auxiliary_loss(scores, counts, loss_weights))
        return chosen, gates * cfg.gate_scale

    def _keep_best_groups(self, ranking: Tensor) -> Tensor:
        """DeepSeek keeps a token within a few groups of experts, so that it travels to few machines."""
        groups = ranking.unflatten(1, (self.cfg.n_expert_groups, -1))  # (tokens, groups, experts in a group)
        merit = groups.topk(self.cfg._traits.group_judged_by).values.sum(dim=-1)
        best = merit.topk(self.cfg.groups_per_token).indices
        barred = torch.ones_like(merit, dtype=torch.bool).scatter(1, best, False)
        return groups.masked_fill(barred[:, :, None], -math.inf).flatten(1)

    def _auxiliary_loss(self, scores: Tensor, counts: Tensor, loss_weights: Tensor) -> Tensor:
        """A token pays for wanting the experts that are busy in its window. If none is, it pays 1 whatever it wants.

        The usual measure is the whole micro-batch. But which windows share one depends on the number of ranks.
        """
        prices = self.cfg.n_experts * _as_shares(counts.float())  # (batch, n_experts)
        wants = _as_shares(scores).view(*loss_weights.shape, -1)  # (batch, tokens, n_experts)
        costs = (wants * prices[:, None]).sum(dim=-1)
        return self.cfg.aux_loss_coef * (costs * loss_weights).sum()

    def end_step(self, shares: Tensor) -> None:
        """Given each expert's share of the global batch, raise the bias of the idle and lower that of the busy."""
        self.load.zero_()
        if self.cfg._traits.biased_router:
            self.e_score_correction_bias += self.cfg.bias_update_rate * (1 / len(shares) - shares).sign()


def _count(choices: Tensor, n_experts: int) -> Tensor:
    """How often each row of `choices` names each expert. bincount would make a GPU wait for its result's length."""
    counts = choices.new_zeros(*choices.shape[:-1], n_experts)
    return counts.scatter_add(-1, choices, torch.ones_like(choices))


def _as_shares(scores: Tensor) -> Tensor:
    """Each row scaled to a sum of 1. Sigmoids can all round to 0."""
    return scores / scores.sum(dim=-1, keepdim=True).clamp(min=1e-20)


class _AlsoMinimize(torch.autograd.Function):
    """Returns `x`. Backward then acts as if `loss` had been added to the final loss, which may be on another rank."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], grads[0].new_ones(())


class Experts(nn.Module):
    """Many feed-forwards, with their matrices stacked: gate_proj[3] is expert 3's."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Parameter(torch.empty(cfg.n_experts, cfg.expert_dim, cfg.emb_dim))
        self.up_proj = nn.Parameter(torch.empty(cfg.n_experts, cfg.expert_dim, cfg.emb_dim))
        self.down_proj = nn.Parameter(torch.empty(cfg.n_experts, cfg.emb_dim, cfg.expert_dim))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The first counts[0] rows go through expert 0, the next counts[1] through expert 1, and so on."""
        gate = _grouped_linear(rows, self.gate_proj, counts)  # (rows, expert_dim)
        up = _grouped_linear(rows, self.up_proj, counts)
        return _grouped_linear(F.silu(gate) * up, self.down_proj, counts)


class MixtureOfExperts(nn.Module):
    """Takes the place of a block's feed-forward. Each token goes through a few experts, and none is dropped."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.gate = Router(cfg)
        self.experts = Experts(cfg)
        self.shared_experts = None  # which every token goes through
        if cfg.shared_expert_dim:
            self.shared_experts = FeedForward(cfg.emb_dim, cfg.shared_expert_dim)
        self.shared_expert_gate = None
        if cfg._traits.gates_shared_expert:
            self.shared_expert_gate = nn.Linear(cfg.emb_dim, 1, bias=False)

    def forward(self, x: Tensor, loss_weights: Tensor | None = None) -> Tensor:
        tokens = x.flatten(0, 1)  # (tokens, emb_dim): to the experts, it doesn't matter where a token stands
        chosen, gates = self.gate(tokens, loss_weights)
        out = self.mix(tokens, chosen, gates)
        if self.shared_experts is not None:
            shared = self.shared_experts(tokens)
            if self.shared_expert_gate is not None:
                shared = shared * self.shared_expert_gate(tokens).sigmoid()
            out = out + shared
        return out.to(_compute_dtype(x)).view_as(x)

    def mix_in_a_loop(self, tokens: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        """What `mix` computes, written plainly. The tests hold the two equal."""
        experts = self.experts
        out = torch.zeros_like(tokens)
        for e in range(len(experts.gate_proj)):
            token_ids, choices = torch.where(chosen == e)
            x = tokens[token_ids]
            hidden = F.silu(x @ experts.gate_proj[e].T) * (x @ experts.up_proj[e].T)
            out[token_ids] += gates[token_ids, choices, None] * (hidden @ experts.down_proj[e].T)
        return out

    def mix(self, tokens: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        """Copy each token once per choice, and sort the copies by expert. Then all experts can run at once."""
        choices = chosen.flatten()  # (tokens x experts_per_token,)
        order = choices.argsort(stable=True)
        token_ids = order // chosen.shape[1]
        counts = _count(choices, self.gate.cfg.n_experts)

        rows = tokens.to(_compute_dtype(tokens)).index_select(0, token_ids)
        rows = self.experts(rows, counts)
        rows = rows * gates.flatten()[order, None]
        return rows.new_zeros(tokens.shape).index_add(0, token_ids, rows)


def _compute_dtype(x: Tensor) -> torch.dtype:
    """What autocast would make of x. It knows nothing of grouped_mm."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def _grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Each group of rows times its own matrix. In one kernel, a GPU needn't tell the host how large the groups are."""
    weights = _local(weights).to(rows.dtype)  # (groups, out, in)
    if _has_grouped_kernel(rows, weights):
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return _linear_group_by_group(rows, weights, counts)


def _has_grouped_kernel(rows: Tensor, weights: Tensor) -> bool:
    row_bytes = math.gcd(*weights.shape[1:]) * weights.element_size()
    if row_bytes % _KERNEL_ALIGNMENT or len(rows) == 0:
        return False
    if rows.is_cuda:
        return rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device) >= (8, 0)
    return rows.is_cpu and (rows.dtype == torch.bfloat16 or not torch.compiler.is_compiling())


@torch.compiler.disable  # The groups' sizes change with every call.
def _linear_group_by_group(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    groups = rows.split(counts.tolist())
    return torch.cat([F.linear(group, weight) for group, weight in zip(groups, weights, strict=True)])


class _InnerNorm(nn.RMSNorm):
    """For a projection's output. Under autocast that is in half precision, and the fused kernel wants one dtype."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class _Rotary(nn.Module):
    """Rotary positions: dimensions i and i + width/2 form a pair, which is turned further at each position."""

    frequencies: Tensor

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.amplitude, _ = _yarn_scales(cfg)
        self.register_buffer("frequencies", _rotary_frequencies(cfg), persistent=False)

    def forward(self, x: Tensor, first_position: int) -> Tensor:
        """x is (batch, tokens, heads, width)."""
        positions = torch.arange(first_position, first_position + x.shape[1], device=x.device)
        angles = positions[:, None, None] * self.frequencies  # (tokens, 1, width / 2)
        cos = self.amplitude * torch.cat([angles, angles], dim=-1).cos()
        sin = self.amplitude * torch.cat([-angles, angles], dim=-1).sin()
        partners = x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * cos.to(x.dtype), partners, sin.to(x.dtype))


def _cached_tokens(cache: _Cache | None) -> int:
    return cache[0].shape[1] if cache else 0


def _remember(cache: _Cache, *new: Tensor) -> _Cache:
    """Add the new tokens' tensors to the cache, and return those of all tokens so far."""
    if cache:
        cache[:] = [torch.cat(pair, dim=1) for pair in zip(cache, new, strict=True)]
    else:
        cache.extend(new)
    return cache


def _attend(q: Tensor, k: Tensor, v: Tensor, drop_rate: float, scale: float | None = None) -> Tensor:
    """Causal attention, from three of (batch, tokens, heads, width) to (batch, tokens, heads x width)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.is_cuda:  # Not all of its fused kernels can share heads, and the plain one holds all tokens x tokens weights.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    v_dim = v.shape[-1]
    if v_dim < k.shape[-1]:  # Likewise, the fused kernels want values as wide as the keys.
        v = F.pad(v, (0, k.shape[-1] - v_dim))
    causal = q.shape[2] > 1  # After the prompt, one token comes at a time, and sees all before it.
    context = F.scaled_dot_product_attention(
        q, k, v, dropout_p=drop_rate, is_causal=causal, scale=scale, enable_gqa=True
    )
    return context[..., :v_dim].transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Grouped-query attention, as in the Llama: several query heads share one key and value head."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        bias = cfg._traits.qkv_bias
        self.q_proj = nn.Linear(cfg.emb_dim, cfg.n_heads * cfg.head_dim, bias=bias)
        self.k_proj = nn.Linear(cfg.emb_dim, cfg.n_kv_heads * cfg.head_dim, bias=bias)
        self.v_proj = nn.Linear(cfg.emb_dim, cfg.n_kv_heads * cfg.head_dim, bias=bias)
        self.o_proj = nn.Linear(cfg.n_heads * cfg.head_dim, cfg.emb_dim, bias=False)
        norm = _InnerNorm if cfg._traits.qk_norm else nn.Identity
        self.q_norm = norm(cfg.head_dim, cfg.norm_eps)
        self.k_norm = norm(cfg.head_dim, cfg.norm_eps)
        self.rotary = _Rotary(cfg)

    def forward(self, x: Tensor, cache: _Cache | None = None) -> Tensor:
        heads = (-1, self.cfg.head_dim)
        q = self.q_proj(x).unflatten(2, heads)  # (batch, tokens, heads, head_dim)
        k = self.k_proj(x).unflatten(2, heads)
        v = self.v_proj(x).unflatten(2, heads)
        q = self.rotary(self.q_norm(q), _cached_tokens(cache))
        k = self.rotary(self.k_norm(k), _cached_tokens(cache))
        if cache is not None:
            k, v = _remember(cache, k, v)
        drop_rate = self.cfg.attention_drop_rate if self.training else 0.0
        return self.o_proj(_attend(q, k, v, drop_rate))


class LatentAttention(nn.Module):
    """DeepSeek's: all heads' keys and values are made from one narrow vector per token, and the cache holds that.

    Turning that vector would turn the values too. So positions get a small key of their own, which all heads share.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        q_dim = cfg.head_dim + cfg.rope_head_dim
        if cfg.q_latent_dim:
            self.q_a_proj = nn.Linear(cfg.emb_dim, cfg.q_latent_dim, bias=False)
            self.q_a_layernorm = _InnerNorm(cfg.q_latent_dim, _LATENT_NORM_EPS)
            self.q_b_proj = nn.Linear(cfg.q_latent_dim, cfg.n_heads * q_dim, bias=False)
        else:
            self.q_proj = nn.Linear(cfg.emb_dim, cfg.n_heads * q_dim, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(cfg.emb_dim, cfg.kv_latent_dim + cfg.rope_head_dim, bias=False)
        self.kv_a_layernorm = _InnerNorm(cfg.kv_latent_dim, _LATENT_NORM_EPS)
        self.kv_b_proj = nn.Linear(cfg.kv_latent_dim, cfg.n_heads * (cfg.head_dim + cfg.v_head_dim), bias=False)
        self.o_proj = nn.Linear(cfg.n_heads * cfg.v_head_dim, cfg.emb_dim, bias=False)
        self.rotary = _Rotary(cfg)
        _, sharpening = _yarn_scales(cfg)
        self.scale = sharpening / math.sqrt(q_dim)

    def forward(self, x: Tensor, cache: _Cache | None = None) -> Tensor:
        cfg = self.cfg
        heads = (cfg.n_heads, -1)
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if cfg.q_latent_dim else self.q_proj(x)
        q, q_position = q.unflatten(2, heads).split([cfg.head_dim, cfg.rope_head_dim], dim=-1)
        q_position = self._turn(q_position, cache)  # (batch, tokens, heads, rope_head_dim)

        latent, k_position = self.kv_a_proj_with_mqa(x).split([cfg.kv_latent_dim, cfg.rope_head_dim], dim=-1)
        latent = self.kv_a_layernorm(latent)  # (batch, tokens, kv_latent_dim)
        k_position = self._turn(k_position[:, :, None], cache)  # (batch, tokens, 1, rope_head_dim)
        if cache is not None:
            latent, k_position = _remember(cache, latent, k_position)
        k, v = self.kv_b_proj(latent).unflatten(2, heads).split([cfg.head_dim, cfg.v_head_dim], dim=-1)

        q = torch.cat([q, q_position], dim=-1)
        k = torch.cat([k, k_position.expand(-1, -1, cfg.n_heads, -1)], dim=-1)
        drop_rate = cfg.attention_drop_rate if self.training else 0.0
        return self.o_proj(_attend(q, k, v, drop_rate, self.scale))

    def _turn(self, x: Tensor, cache: _Cache | None) -> Tensor:
        """DeepSeek pairs neighbouring dimensions. Reordering queries and keys alike leaves their products the same."""
        return self.rotary(torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1), _cached_tokens(cache))


class TransformerBlock(nn.Module):
    def __init__(self, cfg: Config, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.self_attn = LatentAttention(cfg) if cfg._traits.latent_attention else Attention(cfg)
        self.post_attention_layernorm = nn.RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.is_dense = index < cfg.n_dense_layers
        self.mlp: Any = FeedForward(cfg.emb_dim, cfg.ff_dim) if self.is_dense else MixtureOfExperts(cfg)
        self.drop_shortcut = nn.Dropout(cfg.drop_rate)

    def forward(self, x: Tensor, loss_weights: Tensor | None = None, cache: _Cache | None = None) -> Tensor:
        x = x + self.drop_shortcut(self.self_attn(self.input_layernorm(x), cache))
        normed = self.post_attention_layernorm(x)
        update = self.mlp(normed) if self.is_dense else self.mlp(normed, loss_weights)
        return x + self.drop_shortcut(update)


class MoEModel(nn.Module):
    """With Hugging Face's names. Any part may be deleted, and the rest then runs without it."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed_tokens: Any = nn.Embedding(cfg.padded_vocab_size, cfg.emb_dim)
        self.layers = nn.ModuleDict({str(i): TransformerBlock(cfg, i) for i in range(cfg.n_layers)})
        self.norm: Any = nn.RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.lm_head: Any = nn.Linear(cfg.emb_dim, cfg.padded_vocab_size, bias=False)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.cfg.tie_head and self.embed_tokens and self.lm_head:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(
        self,
        x: Tensor,
        targets: Tensor | None = None,
        loss_weights: Tensor | None = None,
        caches: list[_Cache] | None = None,
    ) -> Tensor:
        """Logits (with caches, the last position's); or, given targets, the sum of their losses.

        Training also tells the routers each target's weight in the step's loss (0 for padding), for balancing.
        """
        if self.embed_tokens:
            x = self.embed_tokens(x)
        for i, block in enumerate(self.layers.values()):
            x = block(x, loss_weights, caches[i] if caches else None)
        if not self.lm_head:
            return x
        x = self.norm(x[:, -1:] if caches else x)
        if targets is None:
            return self.lm_head(x)
        return common.chunked_loss(x, self.lm_head.weight, targets)


@torch.no_grad()
def generate(
    model: MoEModel, prompt: list[int], max_new_tokens: int, pick: Callable[[Tensor], int] = common.likeliest
) -> Iterator[int]:
    """Yield new tokens one by one. `pick` chooses each from its logits."""
    model.eval()
    context_length = model.cfg.context_length
    ids = list(prompt)
    caches: list[_Cache] = []
    for _ in range(max_new_tokens):
        if caches and len(ids) <= context_length:
            new = ids[-1:]
        else:  # Once the window slides, the cache holds traces of tokens that have left it.
            new = ids[-context_length:]
            caches = [[] for _ in model.layers]
        logits = model(torch.tensor([new], device=model.norm.weight.device), caches=caches)
        ids.append(pick(logits[0, -1]))
        yield ids[-1]


#####################################
# Distributed set-up
#####################################


def _distributed_setup() -> None:
    """EP, FSDP, PP: join the other ranks. torchrun starts them, and tells each who it is in environment variables."""
    # Two libraries move tensors: NCCL those on a GPU, and gloo the rest.
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, **_where_to_meet())


def _sum_over_ranks(*values: float | Tensor) -> list[float]:
    """Add up each value over all ranks. Every rank must call this, and all get the result."""
    totals = torch.tensor([float(value) for value in values], dtype=torch.float64)
    dist.all_reduce(totals)
    return totals.tolist()


def _from_all_ranks(value: Any) -> list[Any]:
    """Every rank's value, in the order of the ranks. Every rank must call this, and all get the list."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)  # A notebook has no process group.
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _is_stack(tensor: Tensor) -> bool:
    """EP: the experts' stacked matrices are the only weights with three dimensions."""
    return tensor.ndim == 3


def _whole(tensor: Tensor) -> Tensor:
    """FSDP, EP: a DTensor is a tensor of which each rank holds a piece. This puts it together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _local(tensor: Any) -> Tensor:
    """FSDP, EP: this rank's own piece of a DTensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class _Layout:
    """Where this rank stands among the others. The same ranks form two grids: one for experts, one for all else."""

    def __init__(self, cfg: Config, device: torch.device) -> None:
        self.device = device
        self.pp_size = cfg.pipeline_parallel_degree
        self.ep_size = cfg.expert_parallel_degree
        self.data_ranks = dist.get_world_size() // self.pp_size  # EP needs no ranks of its own: all read other windows
        self.pp_rank, self.data_rank = divmod(dist.get_rank(), self.data_ranks)

        kind = "cuda" if device.type == "cuda" else "cpu"
        axes = ("pp", "replicate", "shard")
        shards = _shard_count(cfg, self.data_ranks)
        self.mesh = init_device_mesh(kind, (self.pp_size, self.data_ranks // shards, shards), mesh_dim_names=axes)

        # EP: neighbours hold different experts. FSDP: those who hold the same ones split them further.
        holders = self.data_ranks // self.ep_size
        expert_shards = _expert_shard_count(cfg, self.data_ranks)
        shape = (self.pp_size, holders // expert_shards, expert_shards, self.ep_size)
        self.expert_mesh = init_device_mesh(kind, shape, mesh_dim_names=(*axes, "ep"))

        # PP: the rank that holds each stage. DualPipeV folds the pipeline into a V, such as 0 1 1 0.
        self.stage_ranks = list(range(self.pp_size))
        if cfg._dualpipev:
            self.stage_ranks += self.stage_ranks[::-1]
        self.my_stages = [stage for stage, rank in enumerate(self.stage_ranks) if rank == self.pp_rank]
        self.pp_group = self.mesh["pp"].get_group()

    def my_share(self, starts: np.ndarray, batch_size: int) -> np.ndarray:
        """FSDP, EP: this rank's windows, as (passes, batch). The ranks of a pipeline work on the same windows."""
        return common.deal(starts, self.data_ranks, batch_size)[self.data_rank]


class _AllToAll(torch.autograd.Function):
    """EP: send sent[r] rows to each rank r, and receive received[r] from it. The gradients go the opposite way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grads[0], *ctx.way_back), None, None, None


class _SpreadExperts(Experts):
    """EP: computes what Experts does, though each rank holds only some. The weights stay, and the tokens travel."""

    def __init__(self, cfg: Config, mesh: DeviceMesh) -> None:
        super().__init__(cfg)
        self.group = mesh.get_group()
        for name, stack in list(self.named_parameters()):  # EP: Shard(0) deals out whole experts
            setattr(self, name, nn.Parameter(distribute_tensor(stack, mesh, [Shard(0)], src_data_rank=None)))

    @torch.compiler.disable  # The number of rows that arrive changes with every call.
    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        # EP: first tell each rank how many rows are coming for each of its experts.
        outgoing = counts.view(self.group.size(), -1)  # (ranks, experts on a rank)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        sent, received = torch.stack([outgoing, incoming]).sum(dim=2).tolist()  # the one wait for a GPU

        # EP: the rows are sorted by expert, and so by the rank that they are for.
        rows = _AllToAll.apply(rows, sent, received, self.group)

        # They arrive sorted by sender, and only then by expert.
        experts = torch.arange(incoming.shape[1], device=rows.device).repeat(len(incoming))
        order = experts.repeat_interleave(incoming.flatten(), output_size=len(rows)).argsort(stable=True)
        rows = super().forward(rows.index_select(0, order), incoming.sum(dim=0))
        rows = rows.index_select(0, order.argsort())

        return _AllToAll.apply(rows, received, sent, self.group)  # EP: each result goes back to its token


def _mixtures(model: nn.Module) -> list[MixtureOfExperts]:
    return [module for module in model.modules() if isinstance(module, MixtureOfExperts)]


def _stage_of(name: str, cfg: Config) -> int:
    """PP: the stage that holds a part. The embedding is in the first, and the head in the last."""
    n_stages = _stage_count(cfg)
    if name.startswith("layers."):
        return int(name.split(".")[1]) * n_stages // cfg.n_layers
    return 0 if name.startswith("embed_tokens") else n_stages - 1


def _keep_stage(model: MoEModel, stage: int) -> None:
    """PP: a stage is the model with the other stages' parts deleted."""
    for i in list(model.layers):
        if _stage_of(f"layers.{i}", model.cfg) != stage:
            del model.layers[i]
    for name in ("embed_tokens", "norm", "lm_head"):
        if _stage_of(name, model.cfg) != stage:
            setattr(model, name, None)


def _apply_fsdp(model: MoEModel, cfg: Config, layout: _Layout) -> None:
    """FSDP: each rank keeps a slice of every weight. A block's are gathered just before it runs."""
    precision = MixedPrecisionPolicy(getattr(torch, cfg.dtype), torch.float32, cast_forward_inputs=False)
    # FSDP: stage3 gathers a block again for backward. PP: under DualPipeV, that would give wrong gradients.
    free_early = cfg.sharding == "stage3" and layout.pp_size == 1
    shard = partial(fully_shard, mp_policy=precision, reshard_after_forward=free_early)
    # EP: experts are gathered only among the ranks that hold the same ones. EP has cut dimension 0, so FSDP cuts 1.
    for mixture in _mixtures(model):
        shard(mixture.experts, mesh=_fsdp_axes(layout.expert_mesh), shard_placement_fn=lambda _: Shard(1))
    for block in model.layers.values():
        shard(block, mesh=_fsdp_axes(layout.mesh))
    shard(model, mesh=_fsdp_axes(layout.mesh), reshard_after_forward=False)  # the embedding and the head


def _fsdp_axes(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


def _recomputed(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep only the inputs, and run `forward` again during backward. EP: the tokens then travel again, too."""

    def forward_without_keeping(*inputs: Any) -> Tensor:
        return recompute(forward, *inputs, use_reentrant=False)

    return forward_without_keeping


def _build_stage(cfg: Config, layout: _Layout, stage: int) -> MoEModel:
    """This rank's part of one stage. It is cut up first, and given memory only then: no rank holds the whole."""
    with torch.device("meta"):  # shapes only
        model = MoEModel(cfg)
        _keep_stage(model, stage)
        if layout.ep_size > 1:
            for mixture in _mixtures(model):
                mixture.experts = _SpreadExperts(cfg, layout.expert_mesh["ep"])
    for i, block in model.layers.items():
        if cfg.compile:  # inside the recomputing, where a break in the graph would turn compiling off
            block.forward = torch.compile(block.forward)
        if cfg.recompute and i not in cfg.no_recompute_layers:
            block.forward = _recomputed(block.forward)
    if layout.data_ranks > 1:
        _apply_fsdp(model, cfg, layout)
    _give_memory(model, layout.device)
    return model


#####################################
# Training
#####################################

_CLIPPING_EPS = 1e-6  # guards against dividing by a norm of zero
_LOSS_SCALE_INTERVAL = 2000  # steps after which float16's loss scale doubles


class _Passes:
    """Runs a step's micro-batches through the whole model. Each method returns this rank's part of the loss sum."""

    def __init__(self, stages: list[MoEModel], layout: _Layout) -> None:
        self.stages = stages  # With no pipeline, the one stage is the whole model.
        self.layout = layout
        self.cfg = stages[0].cfg

    def train(self, inputs: Tensor, targets: Tensor, weight: float) -> Tensor:
        """Add up the gradients of `weight` times the loss. The tensors are (passes, batch, tokens)."""
        [model] = self.stages
        cfg = self.cfg
        loss_weights = weight * (targets != common.IGNORE)
        loss_sum = torch.zeros((), device=inputs.device)
        for i in range(len(inputs)):
            if isinstance(model, FSDPModule):
                last = i == len(inputs) - 1
                # FSDP: stage1 piles up whole gradients until the last pass. The others scatter them after each.
                model.set_requires_gradient_sync(last or cfg.sharding != "stage1")
                model.set_requires_all_reduce(last)  # among replicas
                model.set_reshard_after_backward(last or cfg.sharding == "stage3")
            with torch.profiler.record_function("forward"), common.autocast(cfg, inputs.device):
                loss = model(inputs[i], targets[i], loss_weights[i])
            (loss * weight).backward()
            loss_sum += loss.detach()
        return loss_sum

    def score(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The same without gradients, for one micro-batch: (batch, tokens)."""
        return self.stages[0](inputs, targets)


class _Pipeline(_Passes):
    """PP: the same, where each rank holds one stage, or under DualPipeV two."""

    def __init__(self, stages: list[MoEModel], layout: _Layout) -> None:
        super().__init__(stages, layout)
        self.by_index = dict(zip(layout.my_stages, stages, strict=True))
        self.schedule: Any = None
        self.weight = 1.0

    def train(self, inputs: Tensor, targets: Tensor, weight: float) -> Tensor:
        if self.schedule is None:
            self.schedule = self._create_schedule(inputs)
        self.weight = weight
        # PP: the schedule cuts its arguments into micro-batches. Only the first stage takes the inputs.
        first = [inputs.flatten(0, 1)] if 0 in self.by_index else []
        targets = targets.flatten(0, 1)
        for_all = {"targets": targets, "loss_weights": weight * (targets != common.IGNORE)}
        losses: list[Tensor] = []  # stays empty but on the last stage's rank
        with common.autocast(self.cfg, inputs.device):
            self.schedule.step(*first, **for_all, target=targets, losses=losses, return_outputs=False)
        if self.cfg.tie_head:
            self._sum_tied_gradients()
        return sum((loss.detach() for loss in losses), torch.zeros((), device=inputs.device)) / weight

    def score(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """PP: with no backward there is nothing to schedule. Each stage receives, computes and sends."""
        layout = self.layout
        x = inputs
        for index, stage in self.by_index.items():
            if not stage.embed_tokens and index - 1 not in self.by_index:
                x = self._activations(inputs)
                dist.recv(x, group=layout.pp_group, group_src=layout.stage_ranks[index - 1])
            x = stage(x, targets)
            if stage.lm_head:
                return x
            if index + 1 not in self.by_index:
                dist.send(x, group=layout.pp_group, group_dst=layout.stage_ranks[index + 1])
        return torch.zeros(())

    def _activations(self, inputs: Tensor) -> Tensor:
        """PP: room for what one stage hands the next. Under FSDP even the embedding is in --dtype."""
        dtype = getattr(torch, self.cfg.dtype) if self.layout.data_ranks > 1 else torch.float32
        return inputs.new_empty(*inputs.shape, self.cfg.emb_dim, dtype=dtype)

    def _weigh(self, loss: Tensor, _targets: Tensor) -> Tensor:
        return loss * self.weight

    def _create_schedule(self, inputs: Tensor) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleDualPipeV

        cfg = self.cfg
        activations = self._activations(inputs[0]).requires_grad_()
        loss = torch.zeros((), device=inputs.device, requires_grad=True)
        # PP: DualPipeV puts off the weights' half of some backward passes, to fill idle time with. A compiled block
        # can't be halved, and a recomputed one would run again for each weight. Those do it all at once.
        nothing_put_off = (lambda: lambda: None) if cfg.compile or cfg.recompute else None
        stages: list[Any] = [
            PipelineStage(
                stage,
                index,
                len(self.layout.stage_ranks),
                inputs.device,
                # Without examples, torch would learn the shapes from a trial pass, which the routers would count.
                input_args=inputs[0] if stage.embed_tokens else activations,
                output_args=loss if stage.lm_head else activations,
                group=self.layout.pp_group,
                dw_builder=nothing_put_off,
            )
            for index, stage in self.by_index.items()
        ]
        if cfg._dualpipev:
            return ScheduleDualPipeV(stages, len(inputs), self._weigh, scale_grads=False)
        return Schedule1F1B(stages[0], len(inputs), self._weigh, scale_grads=False)

    def _sum_tied_gradients(self) -> None:
        """PP: the first and the last stage each have a copy of a tied head. With the same gradient, they stay equal."""
        ends = [stage.embed_tokens or stage.lm_head for stage in self.stages]
        grads = [_local(end.weight.grad) for end in ends if end]
        if len(grads) == 2:  # Under DualPipeV, one rank has both.
            grads[0] += grads[1]
            grads[1].copy_(grads[0])
        elif grads:
            other_end = self.layout.pp_size - 1 - self.layout.pp_rank
            transfer = partial(dist.P2POp, group=self.layout.pp_group, group_peer=other_end)
            theirs = torch.empty_like(grads[0])
            for work in dist.batch_isend_irecv([transfer(dist.isend, grads[0]), transfer(dist.irecv, theirs)]):
                work.wait()
            grads[0] += theirs


def _rebalance(stages: list[MoEModel], cfg: Config, layout: _Layout) -> Tensor:
    """Show each router its experts' shares of the global batch. Returns those of all blocks: (blocks, n_experts)."""
    routers: dict[int, Router] = {}
    for stage in stages:
        for i, block in stage.layers.items():
            if isinstance(block.mlp, MixtureOfExperts):
                routers[int(i) - cfg.n_dense_layers] = block.mlp.gate
    loads = torch.zeros(cfg.n_layers - cfg.n_dense_layers, cfg.n_experts, dtype=torch.int64, device=layout.device)
    for row, router in routers.items():
        loads[row] = router.load
    if dist.get_world_size() > 1:
        dist.all_reduce(loads)  # EP: each rank has counted its own windows' tokens. PP: and only in its own blocks.
    shares = loads / loads.sum(dim=1, keepdim=True)
    for row, router in routers.items():
        router.end_step(shares[row])
    return shares


def _gradient_norm(stages: list[MoEModel], layout: _Layout) -> Tensor:
    """The norm of all gradients of the whole model, wherever their pieces are."""
    parameters = [p for p in _named_tensors(stages).values() if p.requires_grad]
    holds_second_copy = stages[0].cfg.tie_head and stages[0].lm_head and not stages[0].embed_tokens
    if holds_second_copy:  # PP: a tied head counts once
        parameters = [p for p in parameters if p is not stages[0].lm_head.weight]
    experts = [_local(p.grad) for p in parameters if _is_stack(p)]
    others = [_local(p.grad) for p in parameters if not _is_stack(p)]

    squares = torch.zeros((), device=layout.device)
    for grads, mesh in ((experts, layout.expert_mesh), (others, layout.mesh)):
        norm = nn.utils.get_total_norm(grads, foreach=layout.device.type != "mps")
        squares += norm.square() / mesh["replicate"].size()  # FSDP: replicas hold the same pieces
    if dist.get_world_size() > 1:
        dist.all_reduce(squares)  # EP, FSDP, PP
    return squares.sqrt()


class _Updater:
    """Turns a step's batch into new weights."""

    def __init__(self, passes: _Passes, cfg: Config, layout: _Layout) -> None:
        self.passes = passes
        self.cfg = cfg
        self.layout = layout
        self.parameters = [p for stage in passes.stages for p in stage.parameters()]
        self.optimizer = common.adamw(cfg, self.parameters)
        self.loss_scale = cfg.scale_loss if cfg.dtype == "float16" else 1.0  # keeps small float16 gradients above 0

    def accumulate_gradients(self, inputs: Tensor, targets: Tensor, n_tokens: int) -> Tensor:
        """Leave the gradient of the global batch's mean loss. Returns this rank's part of the sum of the losses."""
        layout = self.layout
        self.optimizer.zero_grad()
        inputs = inputs.to(layout.device, non_blocking=True)
        targets = targets.to(layout.device, non_blocking=True)
        # FSDP adds up the data ranks' gradients and divides by their number. Undo that division.
        loss_sum = self.passes.train(inputs, targets, weight=self.loss_scale * layout.data_ranks / n_tokens)
        # EP: an expert's gradient holds the tokens of all ranks too, but FSDP divided only by those that hold it.
        for p in self.parameters:
            if _is_stack(p) and layout.ep_size > 1:
                _local(p.grad).div_(layout.ep_size)
        return loss_sum

    def clip_and_step(self, lr: float, step: int) -> Tensor:
        """Returns the gradient's norm before clipping."""
        cfg = self.cfg
        norm = _gradient_norm(self.passes.stages, self.layout) / self.loss_scale
        if cfg.dtype == "float16" and not norm.isfinite():  # The norm is global, so all ranks skip together.
            self.loss_scale /= 2
            return norm
        clipping = ((cfg.grad_clip or math.inf) / (norm + _CLIPPING_EPS)).clamp(max=1)
        factor = clipping / self.loss_scale
        for p in self.parameters:
            _local(p.grad).mul_(factor)
        common.set_lr(self.optimizer, lr)
        self.optimizer.step()  # EP, FSDP, PP: each rank updates the pieces that it holds
        if cfg.dtype == "float16" and step % _LOSS_SCALE_INTERVAL == 0:
            self.loss_scale *= 2
        return norm


@torch.no_grad()
def _evaluate(
    passes: _Passes, tokenizer: common.Tokenizer, tokens: common.Tokens, limit: float = math.inf
) -> dict[str, Any]:
    """Score each token once, or an evenly spaced `limit` of them."""
    cfg = passes.cfg
    layout = passes.layout
    for stage in passes.stages:
        stage.eval()
    n_windows = math.ceil(max(len(tokens) - 1, 0) / cfg.seq_len)  # The last may be short.
    starts = cfg.seq_len * common.held_out(n_windows, limit / cfg.seq_len)

    loss_sum = 0.0
    n_tokens = 0
    n_bytes = 0
    # EP: a rank with no window left still makes its pass, on padding. The others need its experts.
    for batch in layout.my_share(starts, cfg.eval_batch_size or cfg.batch_size):
        inputs, targets = tokens.examples(batch, cfg.seq_len)
        with common.autocast(cfg, layout.device):
            loss_sum += passes.score(inputs.to(layout.device), targets.to(layout.device)).item()
        if layout.pp_rank == 0:  # PP: all ranks of a pipeline see these windows
            n_tokens += int((targets != common.IGNORE).sum())
            n_bytes += tokenizer.count_bytes(targets)
    for stage in passes.stages:
        for module in stage.modules():
            if isinstance(module, FSDPModule):  # FSDP: no backward has come to free what forward gathered
                module.reshard()
    return common.scores(*_sum_over_ranks(loss_sum, n_tokens, n_bytes))


def _train(passes: _Passes, tokenizer: common.Tokenizer, start: Path | None) -> None:
    """`start` holds the weights to start from, if any."""
    cfg = passes.cfg
    layout = passes.layout
    stages = passes.stages
    with common.roll_call(_from_all_ranks, "reading the data"):
        dataset, val_tokens, test_tokens = common.create_datasets(cfg, tokenizer)
    validate = partial(_evaluate, passes, tokenizer, val_tokens)
    eval_limit = cfg.eval_limit(cfg.eval_iters, layout.data_ranks)
    n_tokens = cfg.global_batch_size * cfg.seq_len
    updater = _Updater(passes, cfg, layout)

    steps_per_epoch = sum(dataset.sizes) / cfg.global_batch_size
    run = common.Run(cfg, tokenizer, dataset.fingerprint, steps_per_epoch, val_tokens.fingerprint)
    common.check_ranks_agree(_from_all_ranks(run.must_agree))
    checkpoint = _from_all_ranks(run.open())[0]  # Rank 0 picks it, so that all read their pieces of the same one.
    if checkpoint:
        _resume(checkpoint, updater, dataset)
    else:
        _fill_in_weights(stages, start)
    about_the_data = common.describe_data(cfg, dataset.tokens, val_tokens)
    run.start(checkpoint, layout.device, dist.get_world_size(), count_parameters(cfg), about_the_data, _flops(cfg))
    _print_layout(stages, layout)
    common.print_beginnings(tokenizer, training=dataset.tokens, validation=val_tokens, test=test_tokens)
    if run.evaluates_first and cfg.do_eval:
        run.log_eval(validate(eval_limit))

    for inputs, targets in run.steps(_create_dataloader(dataset, cfg, run.step, layout)):  # counts run.step, from 1
        for stage in stages:
            stage.train()
        common.seed_step(cfg.seed, run.step, dist.get_rank())  # Each rank needs its own dropout masks.
        run.count_tokens(n_tokens)
        [stop_votes] = _sum_over_ranks(run.wants_to_stop)  # If one rank is told to stop, all do.

        loss_sum = updater.accumulate_gradients(inputs, targets, n_tokens)
        lr = common.learning_rate(cfg, run.step, cfg.decay_steps)
        grad_norm = updater.clip_and_step(lr, run.step)
        shares = _rebalance(stages, cfg, layout)

        if run.due(cfg.log_interval):
            [total_loss] = _sum_over_ranks(loss_sum)  # the whole batch's, without the balancing loss
            run.log_train(total_loss / n_tokens, lr, grad_norm, **_describe_loads(shares))
        if cfg.do_eval and run.due(cfg.eval_interval):
            with run.paused():  # the clock, that is
                run.log_eval(validate(eval_limit))
        elif cfg.do_eval and run.due(cfg.save_interval):
            with run.paused():  # Score every checkpoint, so that the best can be kept.
                run.note_score(validate(eval_limit))
        if run.due(cfg.save_interval) or stop_votes:
            with run.paused():
                _save_checkpoint(run, updater, dataset)
        if stop_votes:
            break

    _finish(run, passes, tokenizer, val_tokens, test_tokens)


def _finish(
    run: common.Run, passes: _Passes, tokenizer: common.Tokenizer, val: common.Tokens, test: common.Tokens
) -> None:
    """The plots; and unless the run has stopped early, the last scores and the model."""
    cfg = passes.cfg
    if dist.get_rank() == 0 and not run.dry:
        _plot_loads(run.rows, cfg, run.folder / "experts.png")
    if cfg.do_train and not run.is_over:
        run.finish(None)
        return
    limit = partial(cfg.eval_limit, data_ranks=passes.layout.data_ranks, final=True)
    final = _evaluate(passes, tokenizer, val, limit(cfg.eval_iters)) if cfg.do_eval else {}
    tested = _evaluate(passes, tokenizer, test, limit(cfg.test_iters)) if cfg.do_predict else {}
    more = {}
    if tested:
        common.say(f"test {common.describe(tested)}")
        more = {"test_loss": tested["loss"], "test_bpb": tested["bits_per_byte"]}
    if not run.dry:
        _export(passes.stages, tokenizer, passes.layout, run.folder / "model")
    run.finish(final, **more)


#####################################
# The command line
#####################################


def main() -> None:
    try:
        with common.plain_errors():
            _distributed_setup()  # First of all. Once ranks are connected, one that fails leaves no other waiting.
            cfg = Config.parse(__doc__, gather=_from_all_ranks)
            if cfg.command in ("prepare", "sample") and dist.get_world_size() > 1:
                raise UserError(f"{cfg.command} is a job for one process. Run it with plain python.")
            if cfg.has_nothing_to_do:
                cfg.say_finished()
            elif cfg.command == "prepare":
                common.prepare(cfg)
            else:
                _run_command(cfg)
            dist.barrier()  # Wait for rank 0 to finish writing.
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _run_command(cfg: Config) -> None:
    # RANK numbers all processes, and LOCAL_RANK those on this machine. The latter picks the GPU.
    local_rank = int(os.getenv("LOCAL_RANK", "0"))
    local_size = int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    device = common.pick_device(cfg, local_rank, local_size)
    with common.roll_call(_from_all_ranks, "finding the model"):
        start, tokenizer = read_model_config(cfg)
    _settle_the_machine(cfg, device)
    layout = _Layout(cfg, device)
    stages = [_build_stage(cfg, layout, stage) for stage in layout.my_stages]
    passes = _Pipeline(stages, layout) if layout.pp_size > 1 else _Passes(stages, layout)
    if cfg.command == "train":
        _train(passes, tokenizer, start)
        return

    _fill_in_weights(stages, start)
    if cfg.command == "eval":
        with common.roll_call(_from_all_ranks, "reading the data"):
            tokens = common.load_eval_tokens(cfg, tokenizer)
        common.say(json.dumps(_evaluate(passes, tokenizer, tokens)))
    elif cfg.command == "sample":
        common.print_sample(cfg, tokenizer, generate, stages[0])
    else:
        folder = common.export_target(cfg.to, cfg)
        _export(stages, tokenizer, layout, folder)
        common.say(str(folder))


def load(source: str | Path, **settings: Any) -> tuple[MoEModel, common.Tokenizer]:
    """For use from Python: a run, checkpoint, folder or Hub name. `settings` are flags, as in tokenizer="bytes"."""
    cfg = Config.for_loading(source, **settings)
    start, tokenizer = read_model_config(cfg)
    with torch.device("meta"):
        model = MoEModel(cfg)
    _give_memory(model, torch.device("cpu"))
    _fill_in_weights([model], start)
    return model.eval(), tokenizer


#####################################
# Appendix: presets and derived settings
#####################################

# fmt: off
Config.PRESETS = {
    "moe-small": dict(split="949,50,1", n_kv_heads=4, experts_per_token=4, expert_dim=384, batch_size=16,
                      max_steps=2000, warmup_ratio=0.05, aux_loss_coef=0.01),
    "finetune":  dict(split="949,50,1", seq_len=256, global_batch_size=8, batch_size=2, max_steps=100, lr=1e-4,
                      warmup_ratio=0.05, log_interval=10, eval_interval=50),
    "laptop":    dict(split="949,50,1", vocab_size=2048, emb_dim=64, n_heads=4, n_layers=2, n_experts=8, seq_len=64,
                      max_steps=600, lr=4e-3, min_lr=0.0, warmup_ratio=0.2, lr_schedule="trapezoid",
                      aux_loss_coef=0.02, log_interval=20, eval_interval=200),
}
# fmt: on
_VOCAB_MULTIPLE = 128  # suits GPUs


def _work_out_the_rest(cfg: Config) -> None:
    """The model's derived settings. It is safe to repeat: each follows its source, unless it was chosen."""
    cfg.derive("context_length", cfg.seq_len)
    cfg.derive("padded_vocab_size", common.round_up(common.expected_vocab_size(cfg), _VOCAB_MULTIPLE))
    cfg.derive("head_dim", cfg.emb_dim // cfg.n_heads)
    cfg.derive("n_kv_heads", cfg.n_heads // math.gcd(cfg.n_heads, 2))
    cfg.derive("expert_dim", cfg.emb_dim)
    cfg.derive("groups_per_token", cfg.n_expert_groups)

    implied = _FORMATS[cfg.family].implied  # what all models of the family have
    cfg.derive("normalize_gates", implied.get("normalize_gates", True))
    cfg.derive("shared_expert_dim", implied.get("shared_expert_dim", cfg.expert_dim))
    cfg.derive("kv_latent_dim", implied.get("kv_latent_dim", cfg.emb_dim // 2))
    cfg.derive("rope_head_dim", implied.get("rope_head_dim", common.round_up(cfg.head_dim // 2, 2)))
    cfg.derive("v_head_dim", implied.get("v_head_dim", cfg.head_dim))
    cfg.derive("ff_dim", cfg.experts_per_token * cfg.expert_dim + cfg.shared_expert_dim)


def read_model_config(cfg: Config) -> tuple[Path | None, common.Tokenizer]:
    """Settle the model's shape in `cfg`. Returns where the weights to start from are, if any, and the tokenizer."""
    source, with_weights = cfg.model_source()
    saved = common.find_model(source, cfg, with_weights) if source else None
    if saved:
        _adopt_shape(cfg, saved, source, with_weights)
    elif cfg.input_dir and cfg.launch == "start" and "vocab_size" not in cfg.given:
        cfg.override("vocab_size", 0)  # Ready token files use the whole vocabulary, whatever the preset's.
    tokenizer = common.load_tokenizer(cfg, saved.tokenizer_folder if saved else None)
    cfg.settle()

    if tokenizer.vocab_size > cfg.padded_vocab_size:
        if with_weights:
            raise UserError(
                f"{source} has {cfg.padded_vocab_size} tokens, too few for {cfg.tokenizer}. Check --tokenizer."
            )
        cfg.padded_vocab_size = common.round_up(tokenizer.vocab_size, _VOCAB_MULTIPLE)
    cfg.context_length = max(cfg.context_length, cfg.seq_len)
    _check_shape(cfg)
    return (saved.path if saved and with_weights else None), tokenizer


def _adopt_shape(cfg: Config, saved: common.SavedModel, source: str, with_weights: bool) -> None:
    if saved.is_run:
        names = [*_ModelSettings.__annotations__, *_ExpertSettings.__annotations__]
        shape = {name: 0 if saved.about[name] is None else saved.about[name] for name in names}
    else:
        shape = _settings_from_hugging_face(saved.about, source, with_weights)
    # Flags reshape a new model freely. Weights allow only fewer layers, and changes that concern no tensor.
    free = {"n_layers", "context_length", "drop_rate", "attention_drop_rate", "aux_loss_coef", "bias_update_rate"}
    if not with_weights:
        free = set(shape)
    cfg.adopt(source, **{name: value for name, value in shape.items() if name not in free & cfg.given})
    if "seq_len" not in cfg.given:
        wanted = cfg.seq_len if cfg.command == "train" else saved.about.get("seq_len", Config.seq_len)
        cfg.adopt(source, seq_len=min(wanted, cfg.context_length))
    common.vocabulary_for(cfg, cfg.padded_vocab_size)


def _check_shape(cfg: Config) -> None:
    """Refuse a model that can't be built, or that would not be one of its family."""
    for name, value in _FORMATS[cfg.family].implied.items():
        if getattr(cfg, name) != value:
            flag = f"--{name.replace('_', '-')} {getattr(cfg, name)}"
            raise UserError(f"no {cfg.family} model has {flag}. Drop that, or change --family.")
    if "head_dim" in cfg.derived:
        common.check_divides(cfg, "n_heads", "emb_dim")
    if cfg._traits.latent_attention:
        common.check_divides(cfg, "expert_dim", "shared_expert_dim")
    else:
        common.check_divides(cfg, "n_kv_heads", "n_heads")
    if (cfg.rope_head_dim or cfg.head_dim) % 2:
        name = "--rope-head-dim" if cfg.rope_head_dim else "--head-dim"
        raise UserError(f"rotary positions turn pairs of dimensions. Give an even {name}.")
    if cfg.rope_scaling:
        _check_yarn(cfg.rope_scaling)

    common.check_divides(cfg, "n_expert_groups", "n_experts")
    group_size = cfg.n_experts // cfg.n_expert_groups
    if cfg.groups_per_token > cfg.n_expert_groups or group_size < cfg._traits.group_judged_by:
        raise UserError(
            f"a token can't choose {cfg.groups_per_token} of {cfg.n_expert_groups} groups of {group_size} experts. "
            "Change --groups-per-token, --n-expert-groups or --n-experts."
        )
    if cfg.experts_per_token > cfg.groups_per_token * group_size:
        raise UserError(f"a token has {cfg.groups_per_token * group_size} experts in reach. Lower --experts-per-token.")


def _settle_the_machine(cfg: Config, device: torch.device) -> None:
    """Work out the layout, the batch sizes and whether to compile. Refuse what can't work, with what would."""
    ranks = dist.get_world_size()
    data_ranks = ranks // cfg.pipeline_parallel_degree
    cfg.derive("expert_parallel_degree", math.gcd(data_ranks, cfg.n_experts) if cfg.use_expert_parallel else 1)
    _check_layout(cfg, ranks)
    idle = [word for word in re.findall(r"[^\s,]+", cfg.pipeline_parallel_config) if word != "use_dualpipev"]
    if idle:
        common.notice(f"in --pipeline_parallel_config, these have no effect here: {', '.join(idle)}.")
    cfg.settle_global_batch(data_ranks)
    if cfg.command != "train" or not cfg.do_train:
        cfg.override("compile", False)
        return

    _fill_the_pipeline(cfg, data_ranks)
    remedy = "Start more ranks, or use --sharding stage3, --recompute or --pipeline_parallel_degree."
    common.fit_batch_size(cfg, partial(estimate_memory, cfg, ranks), data_ranks, remedy)
    cfg.batch_size = min(_from_all_ranks(cfg.batch_size))  # Their memory may differ, and their passes must not.
    if device.type == "cpu":
        is_tight = estimate_memory(cfg, ranks, cfg.batch_size).total > common.memory_per_rank(cfg) / 2
        common.set_allocator(spare_memory=is_tight)
    common.can_compile(cfg, device)


def _shard_count(cfg: Config, data_ranks: int) -> int:
    if cfg.sharding in ("", "none"):
        return 1
    return cfg.sharding_parallel_degree or data_ranks


def _expert_shard_count(cfg: Config, data_ranks: int) -> int:
    """FSDP: the ranks that hold the same experts split them, as far as the pieces come out equal."""
    holders = data_ranks // cfg.expert_parallel_degree
    wanted = max(_shard_count(cfg, data_ranks) // cfg.expert_parallel_degree, 1)
    return math.gcd(wanted, holders, cfg.emb_dim, cfg.expert_dim)


def _stage_count(cfg: Config) -> int:
    return 2 * cfg.pipeline_parallel_degree if cfg._dualpipev else cfg.pipeline_parallel_degree


def _check_layout(cfg: Config, ranks: int) -> None:
    pp_size = cfg.pipeline_parallel_degree
    data_ranks, spare = divmod(ranks, pp_size)
    if spare:
        raise UserError(f"PP {pp_size} needs a multiple of {pp_size} ranks, not {ranks}. Start that many.")
    largest = math.gcd(data_ranks, cfg.n_experts)
    if largest % cfg.expert_parallel_degree:
        working = [str(degree) for degree in range(1, largest + 1) if largest % degree == 0]
        raise UserError(
            f"--expert_parallel_degree {cfg.expert_parallel_degree} must divide {cfg.n_experts} experts and "
            f"{data_ranks} data rank(s). These work: {', '.join(working)}."
        )
    shards = _shard_count(cfg, data_ranks)
    if data_ranks % shards:
        raise UserError(
            f"--sharding_parallel_degree {shards} doesn't divide {data_ranks} data ranks. Use {data_ranks}."
        )
    if _stage_count(cfg) > cfg.n_layers:
        raise UserError(
            f"{cfg.n_layers} layers can't fill {_stage_count(cfg)} stages (DualPipeV has two on each rank). "
            "Lower --pipeline_parallel_degree, or raise --n-layers."
        )
    if not set(cfg.no_recompute_layers) <= {str(i) for i in range(cfg.n_layers)}:
        raise UserError(f"--no_recompute_layers takes layers from 0 to {cfg.n_layers - 1}, with spaces between them.")


def _fill_the_pipeline(cfg: Config, data_ranks: int) -> None:
    """PP: each stage needs a micro-batch to work on. Lower a --batch-size that nobody gave, until there are enough."""
    n_stages = _stage_count(cfg)
    windows = math.ceil(cfg.global_batch_size / data_ranks)
    largest = max(windows // n_stages, 1)
    if n_stages > 1 and "batch_size" not in cfg.given:
        cfg.override("batch_size", min(cfg.batch_size, largest))
    passes = math.ceil(windows / cfg.batch_size)
    if passes < n_stages:
        raise UserError(
            f"{n_stages} pipeline stages need as many micro-batches, and there are {passes}. Use --batch-size "
            f"{largest} with a --global-batch-size of {max(cfg.global_batch_size, data_ranks * n_stages)} or more."
        )


#####################################
# Appendix: rotary frequencies, and YaRN
#####################################


def _rotary_frequencies(cfg: Config) -> Tensor:
    """Radians per position, for each pair of dimensions.

    YaRN lengthens the context. It keeps the waves that turn often within the old one, stretches those that hardly
    turn, and blends in between.
    """
    width = cfg.rope_head_dim or cfg.head_dim
    frequencies = 1 / cfg.rope_theta ** (torch.arange(0, width, 2) / width)
    if not cfg.rope_scaling:
        return frequencies
    yarn = json.loads(cfg.rope_scaling)

    def pair_that_turns(times: float) -> float:
        wavelength = yarn["original_max_position_embeddings"] / times
        return width / 2 * math.log(wavelength / (2 * math.pi), cfg.rope_theta)

    first = max(math.floor(pair_that_turns(yarn.get("beta_fast", 32))), 0)
    last = min(math.ceil(pair_that_turns(yarn.get("beta_slow", 1))), width - 1)
    stretched = ((torch.arange(width // 2) - first) / (last - first or 1)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / yarn["factor"], stretched)


def _yarn_scales(cfg: Config) -> tuple[float, float]:
    """Over more tokens, attention must be sharper. The factors for cos and sin, and for latent attention's scores."""
    if not cfg.rope_scaling:
        return 1.0, 1.0
    yarn = json.loads(cfg.rope_scaling)
    growth = 0.1 * math.log(max(yarn["factor"], 1))  # the fit in YaRN's paper
    all_dims = 1 + growth * yarn.get("mscale_all_dim", 0)
    amplitude = 1 + growth
    if yarn.get("mscale") and yarn.get("mscale_all_dim"):
        amplitude = (1 + growth * yarn["mscale"]) / all_dims
    return yarn.get("attention_factor", amplitude), all_dims**2


def _check_yarn(text: str) -> None:
    numbers = {"factor", "original_max_position_embeddings"}
    optional = {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"}
    with suppress(ValueError, TypeError, AttributeError):
        yarn = json.loads(text)
        is_yarn = yarn.pop("rope_type", None) == "yarn" and numbers <= set(yarn) <= numbers | optional
        if is_yarn and all(value > 0 or (key.startswith("mscale") and value == 0) for key, value in yarn.items()):
            return
    raise UserError(
        f"rope_scaling {text} is not one that this script has. It takes rope_type yarn, with numbers above 0 for "
        f"{' and '.join(sorted(numbers))}, and optionally {', '.join(sorted(optional))}."
    )


#####################################
# Appendix: Hugging Face's names
#####################################


@dataclass(frozen=True)
class _Format:
    """How Hugging Face saves a family."""

    architecture: str
    keys: dict[str, str]  # our setting -> the key in config.json
    implied: dict[str, Any]  # our settings that have no key, as all its models agree on them
    defaults: dict[str, Any]  # what transformers takes where config.json is silent
    only: dict[str, Any]  # keys that change the arithmetic, each with the one value that we compute
    tensors: dict[str, str]  # a part of our tensors' names -> theirs


_KEYS = {
    "padded_vocab_size": "vocab_size",
    "emb_dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "tie_head": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "context_length": "max_position_embeddings",
    "attention_drop_rate": "attention_dropout",
    "experts_per_token": "num_experts_per_tok",
}
_GROUPED_QUERY_KEYS = _KEYS | {
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "aux_loss_coef": "router_aux_loss_coef",
}
_QWEN_KEYS = _GROUPED_QUERY_KEYS | {
    "ff_dim": "intermediate_size",
    "n_experts": "num_experts",
    "expert_dim": "moe_intermediate_size",
    "normalize_gates": "norm_topk_prob",
    "n_dense_layers": "mlp_only_layers",  # theirs lists them
}
_DEEPSEEK_KEYS = _KEYS | {
    "head_dim": "qk_nope_head_dim",
    "rope_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
    "q_latent_dim": "q_lora_rank",  # theirs is null for none
    "kv_latent_dim": "kv_lora_rank",
    "ff_dim": "intermediate_size",
    "n_experts": "n_routed_experts",
    "expert_dim": "moe_intermediate_size",
    "shared_expert_dim": "n_shared_experts",  # theirs counts in experts
    "n_dense_layers": "first_k_dense_replace",
    "gate_scale": "routed_scaling_factor",
    "n_expert_groups": "n_group",
    "groups_per_token": "topk_group",
    "aux_loss_coef": "aux_loss_alpha",
}
_DEFAULTS: dict[str, Any] = {
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "router_aux_loss_coef": 1e-3,
    "aux_loss_alpha": 1e-3,
    "head_dim": 0,  # to be worked out
}
_ONLY = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1.0}
_QWEN_ONLY = _ONLY | {"use_sliding_window": False, "decoder_sparse_step": 1}
_DEEPSEEK_ONLY = _ONLY | {"moe_layer_freq": 1, "rope_interleave": True}
_NOT_DEEPSEEK = {
    **dict.fromkeys(("kv_latent_dim", "q_latent_dim", "rope_head_dim", "v_head_dim"), 0),
    **dict.fromkeys(("gate_scale", "n_expert_groups", "groups_per_token"), 1),
}
_FORMATS = {
    "mixtral": _Format(
        "MixtralForCausalLM",
        keys=_GROUPED_QUERY_KEYS | {"n_experts": "num_local_experts", "expert_dim": "intermediate_size"},
        implied=_NOT_DEEPSEEK | {"shared_expert_dim": 0, "n_dense_layers": 0, "normalize_gates": True},
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5},
        only=_ONLY | {"sliding_window": None, "router_jitter_noise": 0.0},
        tensors={".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    ),
    "qwen2_moe": _Format(
        "Qwen2MoeForCausalLM",
        keys=_QWEN_KEYS | {"shared_expert_dim": "shared_expert_intermediate_size"},
        implied=_NOT_DEEPSEEK,
        defaults={"norm_topk_prob": False, "mlp_only_layers": []},
        only=_QWEN_ONLY | {"qkv_bias": True},
        tensors={"shared_experts": "shared_expert"},
    ),
    "qwen3_moe": _Format(
        "Qwen3MoeForCausalLM",
        keys=_QWEN_KEYS,
        implied=_NOT_DEEPSEEK | {"shared_expert_dim": 0},
        defaults={"norm_topk_prob": False, "mlp_only_layers": []},
        only=_QWEN_ONLY,
        tensors={},
    ),
    "deepseek_v2": _Format(
        "DeepseekV2ForCausalLM",
        keys=_DEEPSEEK_KEYS,
        implied={"normalize_gates": False},
        defaults={"first_k_dense_replace": 0, "routed_scaling_factor": 1.0},
        only=_DEEPSEEK_ONLY
        | {"scoring_func": "softmax", "topk_method": "group_limited_greedy", "norm_topk_prob": False},
        tensors={},
    ),
    "deepseek_v3": _Format(
        "DeepseekV3ForCausalLM",
        keys=_DEEPSEEK_KEYS | {"normalize_gates": "norm_topk_prob"},
        implied={},
        defaults={"norm_topk_prob": True},
        only=_DEEPSEEK_ONLY | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        tensors={},
    ),
}


def _settings_from_hugging_face(config: dict[str, Any], source: str, with_weights: bool) -> dict[str, Any]:
    family = config.get("model_type", "")
    if family in ("llama", "mistral", "qwen2", "qwen3"):
        raise UserError(f"{source} is a {family} model, which has no experts. Use llama_fsdp.py.")
    Config.check_model_type(family, source)
    form = _FORMATS[family]
    about = _in_one_spelling(config, form)
    common.refuse_other_values(about, form.only, source)
    if with_weights and about.get("quantization_config"):
        raise UserError(
            f"{source} has a quantization_config, and this script can't read those weights. Use bfloat16 ones."
        )
    if about.get("num_nextn_predict_layers"):
        common.notice(f"{source} has num_nextn_predict_layers. They only add to its training, and are left out here.")
    missing = [key for key in form.keys.values() if key not in about]
    if missing:
        raise UserError(f"the config of {source} lacks {', '.join(missing)}. Add that.")

    settings = {ours: about[theirs] for ours, theirs in form.keys.items()}
    if _FAMILIES[family].latent_attention:
        common.refuse_other_values(about, {"num_key_value_heads": settings["n_heads"]}, source)
        settings["shared_expert_dim"] *= settings["expert_dim"]
    if "mlp_only_layers" in form.keys.values():
        settings["n_dense_layers"] = len(about["mlp_only_layers"])
        common.refuse_other_values(about, {"mlp_only_layers": list(range(settings["n_dense_layers"]))}, source)
    if settings.get("shared_expert_dim") == 0:
        raise UserError(f"{source} has {form.keys['shared_expert_dim']} 0, and its family needs a shared expert here.")
    return settings | form.implied | {"family": family, "rope_scaling": about["rope_scaling"]}


def _in_one_spelling(config: dict[str, Any], form: _Format) -> dict[str, Any]:
    """A config.json with its defaults filled in. transformers' versions and the models' makers differ in small ways."""
    about: dict[str, Any] = _DEFAULTS | form.defaults | _without_nulls(config)
    about.setdefault("num_key_value_heads", about.get("num_attention_heads"))
    if "num_local_experts" in about:
        about.setdefault("num_experts", about["num_local_experts"])
    if "q_lora_rank" in config:
        about["q_lora_rank"] = config["q_lora_rank"] or 0
    if config["model_type"] == "deepseek_v2" and about.get("topk_method", "greedy") == "greedy":
        about |= {"topk_method": "group_limited_greedy", "n_group": 1, "topk_group": 1}

    rope = _without_nulls(about.get("rope_scaling") or about.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            about[key] = rope.pop(key)
    rope.setdefault("original_max_position_embeddings", about.get("max_position_embeddings"))
    about["rope_scaling"] = "" if rope["rope_type"] == "default" else json.dumps(rope, sort_keys=True)
    return about


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _hugging_face_config(cfg: Config) -> dict[str, Any]:
    form = _FORMATS[cfg.family]
    config = {theirs: getattr(cfg, ours) for ours, theirs in form.keys.items()}
    if cfg._traits.latent_attention:
        config["num_key_value_heads"] = cfg.n_heads
        config["n_shared_experts"] = cfg.shared_expert_dim // cfg.expert_dim
        config["q_lora_rank"] = cfg.q_latent_dim or None
        config["num_nextn_predict_layers"] = 0
    if "mlp_only_layers" in config:
        config["mlp_only_layers"] = list(range(cfg.n_dense_layers))
    config["rope_scaling"] = None
    if cfg.rope_scaling:
        config["rope_scaling"] = json.loads(cfg.rope_scaling) | {"type": "yarn"}  # the older name too
    return {"model_type": cfg.family, "architectures": [form.architecture]} | config | form.only


def _hugging_face_name(name: str, cfg: Config, expert: int | None = None) -> str:
    """Its files have a tensor for each expert, where we have a stack."""
    if expert is not None:
        name = name.replace(".experts.", f".experts.{expert}.") + ".weight"
    for ours, theirs in _FORMATS[cfg.family].tensors.items():
        name = name.replace(ours, theirs)
    return name if name.startswith("lm_head") else f"model.{name}"


#####################################
# Appendix: weights in and out
#####################################


def _named_tensors(stages: list[MoEModel]) -> dict[str, Tensor]:
    """The weights and the routers' biases, by names that mean the same in every layout."""
    tensors: dict[str, Tensor] = {}
    for stage in reversed(stages):  # PP: of a tied head's two copies, the first stage's stands for both
        tensors |= dict(stage.named_parameters())
        tensors |= {name: buffer for name, buffer in stage.named_buffers() if name.endswith("bias")}
        if stage.cfg.tie_head and "lm_head.weight" in tensors:
            tensors["embed_tokens.weight"] = tensors.pop("lm_head.weight")
    return tensors


def _give_memory(model: MoEModel, device: torch.device) -> None:
    """EP, FSDP: to this rank's pieces only. The weights are still to be filled in."""
    model.to_empty(device=device)
    model.tie_weights()
    for name, buffer in model.named_buffers():
        if name.endswith("frequencies"):
            buffer.copy_(_rotary_frequencies(model.cfg))
        else:
            buffer.zero_()


@torch.no_grad()
def _fill_in_weights(stages: list[MoEModel], start: Path | None) -> None:
    """From a checkpoint, from Hugging Face's files, or at random."""
    if start and common.load_latest_shards(start, partial(_load_shards, stages, None), _from_all_ranks):
        return
    with common.roll_call(_from_all_ranks, "loading the weights"):
        saved = common.SavedTensors(start) if start else None
        for stage in stages:
            for name, tensor in _named_tensors([stage]).items():
                if _is_stack(tensor):
                    _fill_in_experts(tensor, name, stage.cfg, saved)
                else:
                    weight = _initial_weight(_hugging_face_name(name, stage.cfg), tensor.shape, stage.cfg, saved)
                    tensor.copy_(_cut_like(tensor, weight))


def _initial_weight(name: str, shape: torch.Size, cfg: Config, saved: common.SavedTensors | None) -> Tensor:
    """One whole tensor. Its name decides it, so it is the same however the model is split."""
    if saved is not None:
        return saved.read(name, shape)
    if name.endswith("bias"):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    return common.random_weight(name, shape, cfg.seed)


def _cut_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """FSDP: every rank has made the same weight, so it only needs to be cut."""
    if not isinstance(tensor, DTensor):
        return weight
    return distribute_tensor(weight.to(tensor.device), tensor.device_mesh, tensor.placements, src_data_rank=None)


def _fill_in_experts(stack: Tensor, name: str, cfg: Config, saved: common.SavedTensors | None) -> None:
    """EP: a rank reads only its own experts, one at a time. FSDP: and keeps only its own rows of each."""
    rows = _my_range(stack, dim=1)
    for piece, expert in zip(_local(stack), _my_range(stack, dim=0), strict=True):
        weight = _initial_weight(_hugging_face_name(name, cfg, expert), stack.shape[1:], cfg, saved)
        piece.copy_(weight[rows.start : rows.stop])


def _my_range(stack: Tensor, dim: int) -> range:
    """EP, FSDP: the indices that this rank holds. Experts are always cut into equal pieces."""
    length = _local(stack).shape[dim]
    place = 0
    if isinstance(stack, DTensor) and Shard(dim) in stack.placements:
        place = stack.device_mesh.get_local_rank(stack.placements.index(Shard(dim)))
    return range(place * length, (place + 1) * length)


def _export(stages: list[MoEModel], tokenizer: common.Tokenizer, layout: _Layout, folder: Path) -> None:
    """Write a Hugging Face folder. All ranks take part, as each holds only pieces."""
    common.write_hugging_face_weights(folder, _whole_tensors(stages, layout))
    common.write_hugging_face_config(folder, _hugging_face_config(stages[0].cfg), tokenizer)


@torch.no_grad()
def _whole_tensors(stages: list[MoEModel], layout: _Layout) -> Iterator[tuple[str, Tensor]]:
    """Those of the whole model, under Hugging Face's names. They are put together one at a time."""
    cfg = stages[0].cfg
    mine = _named_tensors(stages)
    with torch.device("meta"):
        shapes = _named_tensors([MoEModel(cfg)])
    for name, blank in shapes.items():
        # EP, FSDP: gather the pieces. PP: the rank that has the stage sends the tensor to the others.
        tensor = _whole(mine[name]) if name in mine else torch.empty_like(blank, device=layout.device)
        if layout.pp_size > 1:
            dist.broadcast(tensor, group=layout.pp_group, group_src=layout.stage_ranks[_stage_of(name, cfg)])
        if _is_stack(tensor):
            for expert, matrix in enumerate(tensor):
                yield _hugging_face_name(name, cfg, expert), matrix
        else:
            yield _hugging_face_name(name, cfg), tensor


#####################################
# Appendix: sharded checkpoints
#####################################


def _training_state(stages: list[MoEModel], optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    """EP, FSDP, PP: everything goes by a tensor's name, and so means the same in every layout."""
    tensors = _named_tensors(stages)
    if optimizer is None:
        return {"model": tensors}
    parameters = {name: p for name, p in tensors.items() if p.requires_grad}
    for p in parameters.values():
        if not optimizer.state[p]:  # Loading fills in tensors that exist, and AdamW makes its own late.
            step = torch.zeros((), device=p.device)
            optimizer.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
    return {"model": tensors, "optimizer": {name: optimizer.state[p] for name, p in parameters.items()}}


def _save_checkpoint(run: common.Run, updater: _Updater, dataset: common.BlendedDataset) -> None:
    """EP, FSDP, PP: each rank writes its pieces into step_N/. Then rank 0 writes step_N.pt, which makes them count."""
    if run.dry:
        return
    [broken] = _sum_over_ranks(sum(not _local(p).isfinite().all() for p in updater.parameters))
    run.check_finite(not broken)
    folder = common.begin_sharded_checkpoint(run)
    dist.barrier()
    try:
        dcp.save(_training_state(updater.passes.stages, updater.optimizer), checkpoint_id=folder)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"cannot write {folder}: {cause}. Check the disk's free space.") from None
    loss_scale = updater.loss_scale if updater.cfg.dtype == "float16" else None
    common.end_sharded_checkpoint(run, _from_all_ranks, taken=dataset.taken, loss_scale=loss_scale)


def _load_shards(stages: list[MoEModel], optimizer: torch.optim.Optimizer | None, checkpoint: dict[str, Any]) -> None:
    """EP, FSDP, PP: each rank reads the pieces that it needs now, whichever ranks wrote them."""
    folder = common.folder_of_shards(checkpoint, _from_all_ranks)
    for stage in stages:  # PP: one at a time, as two may hold a tied head
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # `load` needs no process group
            dcp.load(_training_state([stage], optimizer), checkpoint_id=folder)


def _resume(checkpoint: dict[str, Any], updater: _Updater, dataset: common.BlendedDataset) -> None:
    _load_shards(updater.passes.stages, updater.optimizer, checkpoint)
    dataset.taken = checkpoint["taken"]
    if updater.cfg.dtype == "float16" and checkpoint["loss_scale"]:
        updater.loss_scale = checkpoint["loss_scale"]


def _where_to_meet() -> dict[str, Any]:
    """Ranks find each other through a key-value store, which torchrun keeps at MASTER_ADDR."""
    if "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://"))
        # Under a new name on each start, or a restart would find the addresses of dead ranks.
        store = dist.PrefixStore(common.attempt_name(store, rank, world_size), store)
        return {"store": store, "rank": rank, "world_size": world_size, "timeout": common.NO_TIMEOUT}
    common.check_launcher(ranks=1, launcher="torchrun")
    return {"store": dist.FileStore(common.scratch_file(), 1), "rank": 0, "world_size": 1}  # plain `python`


#####################################
# Appendix: sizes and memory
#####################################


def _block_sizes(cfg: Config, index: int) -> tuple[int, int]:
    """A block's parameters: those of its routed experts, and all others."""
    with torch.device("meta"):
        parameters = list(TransformerBlock(cfg, index).parameters())
    in_experts = sum(p.numel() for p in parameters if _is_stack(p))
    return in_experts, sum(p.numel() for p in parameters) - in_experts


def count_parameters(cfg: Config, active: bool = False) -> int:
    """Of the whole model; or only the `active` ones, which a token meets."""
    tables = 1 if cfg.tie_head else 2
    count = cfg.emb_dim * (tables * cfg.padded_vocab_size + 1)  # and the last norm
    for index in range(cfg.n_layers):
        in_experts, others = _block_sizes(cfg, index)
        if active:
            in_experts = in_experts // cfg.n_experts * cfg.experts_per_token
        count += in_experts + others
    return count


def _flops(cfg: Config) -> int:
    """A token's cost in training. From this the log works out how much of a GPU's peak we use (MFU)."""
    looked_up = 0 if cfg.tie_head else cfg.padded_vocab_size * cfg.emb_dim  # which costs nothing
    widths = cfg.head_dim + cfg.rope_head_dim + (cfg.v_head_dim or cfg.head_dim)  # of a key and a value
    attention = cfg.n_layers * cfg.n_heads * widths * cfg.seq_len
    return 6 * (count_parameters(cfg, active=True) - looked_up + attention)  # 2 forward, and 4 backward


def estimate_memory(cfg: Config, ranks: int, samples: int) -> common.Memory:
    return common.Memory()


#####################################
# Appendix: reports
#####################################

_LAYERS_IN_LEGEND = 8


def _print_layout(stages: list[MoEModel], layout: _Layout) -> None:
    cfg = stages[0].cfg
    parts = []
    for stage in stages:
        layers = list(stage.layers)
        if stage.embed_tokens:
            parts.append("embedding")
        parts.append(f"layers {layers[0]}-{layers[-1]}")
        if stage.lm_head:
            parts.append("head")
    per_rank = cfg.n_experts // layout.ep_size
    first = per_rank * layout.expert_mesh["ep"].get_local_rank()
    experts = f"{first}-{first + per_rank - 1}"
    megabytes = sum(_local(p).nbytes for stage in stages for p in stage.parameters()) / 1e6
    row = f"  {dist.get_rank():>4}{experts:>9}{megabytes:>9,.1f} MB{2 * megabytes:>9,.1f} MB  [{' | '.join(parts)}]"

    active = f"{count_parameters(cfg, active=True):,} parameters"
    common.say(f"  experts {cfg.family}: a token meets {cfg.experts_per_token} of {cfg.n_experts}, and {active}")
    degrees = f"EP {layout.ep_size}, FSDP {layout.mesh['shard'].size()} (experts {layout.expert_mesh['shard'].size()})"
    if layout.pp_size > 1:
        degrees += f", PP {layout.pp_size} with {'DualPipeV' if cfg._dualpipev else '1F1B'}"
    common.say(f"  layout  {degrees}")
    common.say("\n".join(["  rank  experts     weights   optimizer  holds its part of", *_from_all_ranks(row)]))


def _describe_loads(shares: Tensor) -> dict[str, Any]:
    """For the log. A load of 1 is the mean; an expert that every token chooses has n_experts / experts_per_token."""
    if not len(shares):
        return {}
    loads = shares.cpu() * shares.shape[1]  # (blocks, n_experts)
    busiest = loads.max().item()
    return {
        "remark": f"busiest expert {busiest:.2f} x",
        "busiest_expert": busiest,
        "busiest_by_layer": loads.amax(dim=1).tolist(),
        "idlest_by_layer": loads.amin(dim=1).tolist(),
    }


def _plot_loads(rows: list[dict[str, Any]], cfg: Config, path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    rows = [row for row in rows if "busiest_expert" in row]
    if not rows:
        return
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    steps = [row["step"] for row in rows]
    layers = range(cfg.n_dense_layers, cfg.n_layers)
    colors = colormaps["viridis"](np.linspace(0, 0.8, len(layers)))
    named = layers[:: math.ceil(len(layers) / _LAYERS_IN_LEGEND)]
    for i, layer in enumerate(layers):
        label = f"layer {layer}" if layer in named else None
        axes.plot(steps, [row["busiest_by_layer"][i] for row in rows], ".-", color=colors[i], label=label)
        axes.plot(steps, [row["idlest_by_layer"][i] for row in rows], ".--", color=colors[i])
    axes.axhline(1, color="gray", linewidth=1)
    axes.set(xlabel="step", ylabel="tokens, against the mean expert's", xlim=(0, None), ylim=(0, None))
    axes.set_title("each layer's busiest expert (solid) and its idlest (dashed)")
    axes.grid(alpha=0.3)
    axes.legend()
    with common.atomic(path) as file:
        figure.savefig(file, format="png", dpi=120)


if __name__ == "__main__":
    main()
