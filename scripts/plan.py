"""Will it fit, and in which layout? Arithmetic on a model's config, before any GPU is rented.

    python scripts/plan.py --model_name_or_path Qwen/Qwen2-7B --gpus 8 --gpu-memory 80 --seq-len 4096

It lists the layouts that llama_fsdp.py or moe_ep.py accept, the best first. Memory is those scripts' own
check, and traffic is the lessons' formulas. All figures for GPUs are estimates.
"""

import argparse
import copy
import itertools
import json
import math
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import common  # noqa: E402
import llama_fsdp  # noqa: E402
import moe_ep  # noqa: E402

_EFFICIENCY = 0.45  # of a GPU's peak, while it computes
_RECOMPUTE_COST = 4 / 3  # a second forward, beside a forward and a backward that costs two
_COST_OF_A_CUT = 1.03  # Each kind of model parallelism makes the products smaller, and ranks wait for each other.
_USUAL_STEP = 2**22  # tokens
_SHORTEST_PIECE = 1024  # tokens: a window is cut no finer, but for in half
_MOST_GPUS = 2**14
_SHOWN = 12


#####################################
# What is sent
#####################################


@dataclass
class _Transfer:
    """A rank's collectives of one kind with one group, over a step."""

    kind: str
    size: float  # bytes of the whole tensors, as --profile counts them
    ranks: int  # in the group
    span: int  # the group lies within so many neighbouring ranks
    overlaps: bool = False  # with the arithmetic

    @property
    def sent(self) -> float:
        """In a ring, a rank sends all pieces but its own. An all-reduce is a reduce-scatter and an all-gather."""
        if self.kind == "send":
            return self.size
        rounds = 2 if self.kind == "all-reduce" else 1
        return rounds * self.size * (self.ranks - 1) / self.ranks


def _fsdp_transfers(
    cfg: Any, blocks: float, rest: float, group: tuple[int, int, int], stage: int, passes: int
) -> Iterator[_Transfer]:
    """Of the parameters in the `blocks` and the `rest`. `group` is shards, replicas, and the shards' spacing."""
    shards, replicas, distance = group
    gathered = passes * (2 * blocks + rest) if stage == 3 else blocks + rest
    scatters = 1 if stage == 1 else passes
    span = shards * distance
    yield _Transfer("all-gather", common.number_bytes(cfg) * gathered, shards, span, overlaps=True)
    yield _Transfer("reduce-scatter", 4 * scatters * (blocks + rest), shards, span, overlaps=True)
    yield _Transfer("all-reduce", 4 * (blocks + rest) / shards, replicas, replicas * span, overlaps=True)


def _pipeline_transfers(holders: list[int], me: int, size: float, tied: float, gpus: int) -> Iterator[_Transfer]:
    """`holders` has each stage's rank. Each boundary with another rank carries activations, or their gradients."""
    boundaries = sum(me in pair and pair[0] != pair[1] for pair in itertools.pairwise(holders))
    yield _Transfer("send", boundaries * size, 2, gpus)
    if (me == holders[0]) != (me == holders[-1]):
        yield _Transfer("send", tied, 2, gpus)


def _llama_transfers(cfg: Any, layout: Any, samples: int) -> Iterator[_Transfer]:
    stages = layout.stages(cfg)
    layers = sum(llama_fsdp.stage_of(f"layers.{i}", cfg) in stages for i in range(cfg.n_layers))
    ends = sum(llama_fsdp.stage_of(name, cfg) in stages for name in ("embed_tokens", "lm_head"))
    passes = _passes(cfg, layout, samples)
    tokens = passes * samples * cfg.seq_len / layout.context_ranks
    size = common.number_bytes(cfg)
    forwards = 2 if cfg.recompute else 1

    table = cfg.padded_vocab_size * cfg.emb_dim / layout.tp
    rest = table * (min(ends, 1) if cfg.tie_head else ends)
    blocks = layers * llama_fsdp.block_parameters(cfg) / layout.tp
    shards = layout.shard * layout.context_ranks
    stage = llama_fsdp._stage_in_effect(cfg, layout)
    yield from _fsdp_transfers(cfg, blocks, rest, (shards, layout.replicate, layout.tp), stage, passes)

    # TP sums each of a block's two branches, forward and backward. A recomputed block stops before its last sum.
    activations = tokens * cfg.emb_dim * size
    sums = layers * (3 + forwards) + ends
    if cfg.sequence_parallel:
        yield _Transfer("reduce-scatter", sums * activations, layout.tp, layout.tp)
        yield _Transfer("all-gather", (sums + layers * (forwards - 1)) * activations, layout.tp, layout.tp)
    else:
        yield _Transfer("all-reduce", sums * activations, layout.tp, layout.tp)

    per_head = layers * tokens * cfg.head_dim
    kv_heads = math.lcm(cfg.n_kv_heads // layout.tp, layout.sep)
    traded = (forwards + 1) * 2 * (cfg.n_heads / layout.tp + kv_heads) * per_head * size  # q and the result; k and v
    yield _Transfer("all-to-all", traded, layout.sep, layout.sep * layout.tp)
    # Keys and values go round in forward and in backward. Their gradients, in float32, go all the way home.
    bytes_per_number = (forwards + 1) * (layout.ring - 1) * size + layout.ring * 4
    span = layout.context_ranks * layout.tp
    yield _Transfer("send", 2 * kv_heads * per_head * bytes_per_number, layout.ring, span, overlaps=True)

    holders = [number % layout.pp for number in range(len(stages) * layout.pp)]
    handed_on = tokens * cfg.emb_dim * llama_fsdp._shortcut_dtype(cfg, layout).itemsize
    if cfg.sequence_parallel:
        handed_on /= layout.tp
    tied = 4 * table / shards if cfg.tie_head else 0
    yield from _pipeline_transfers(holders, layout.place("pp"), handed_on, tied, math.prod(layout.shape))


def _expert_transfers(cfg: Any, layout: Any, samples: int) -> Iterator[_Transfer]:
    """It takes the experts' loads to be even."""
    layers = moe_ep._my_layers(cfg, layout)
    passes = _passes(cfg, layout, samples)
    tokens = passes * samples * cfg.seq_len
    stage = moe_ep._stage_in_effect(cfg, layout)

    in_experts = sum(moe_ep._block_parameters(cfg, i)[0] for i in layers) / layout.ep
    others = sum(moe_ep._block_parameters(cfg, i)[1] for i in layers)
    tables = moe_ep._table_parameters(cfg, layout)
    yield from _fsdp_transfers(cfg, others, tables, (layout.shard, layout.replicate, 1), stage, passes)
    experts_group = (layout.expert_shard, layout.expert_replicate, layout.ep)
    yield from _fsdp_transfers(cfg, in_experts, 0, experts_group, stage, passes)

    journeys = 6 if cfg.recompute else 4  # there and back, in each forward and in backward
    rows = sum(i >= cfg.n_dense_layers for i in layers) * tokens * cfg.experts_per_token
    yield _Transfer("all-to-all", journeys * rows * cfg.emb_dim * common.number_bytes(cfg), layout.ep, layout.ep)

    handed_on = tokens * cfg.emb_dim * moe_ep._shortcut_dtype(cfg, layout).itemsize
    tied = 4 * cfg.padded_vocab_size * cfg.emb_dim / layout.shard if cfg.tie_head else 0
    gpus = layout.pp * layout.data_ranks
    yield from _pipeline_transfers(moe_ep._stage_ranks(cfg), layout.pp_rank, handed_on, tied, gpus)


def _transfers(cfg: Any, layout: Any, samples: int) -> list[_Transfer]:
    of_a_step = _expert_transfers if isinstance(cfg, moe_ep.Config) else _llama_transfers
    return [transfer for transfer in of_a_step(cfg, layout, samples) if transfer.ranks > 1 and transfer.size]


def _passes(cfg: Any, layout: Any, samples: int) -> int:
    passes = math.ceil(cfg.global_batch_size / (layout.data_ranks * samples))
    return passes if isinstance(cfg, moe_ep.Config) else llama_fsdp.micro_batches(passes, cfg)


def _idle_share(cfg: Any, layout: Any, samples: int) -> float:
    if isinstance(cfg, moe_ep.Config):
        return moe_ep.idle_share(cfg, layout, samples)
    return (layout.pp - 1) / (cfg.virtual_pp_degree * _passes(cfg, layout, samples) + layout.pp - 1)


#####################################
# The layouts
#####################################


@dataclass
class _Plan:
    settings: dict[str, Any]
    memory: common.Memory
    fits: bool
    sent: float
    idle: float
    seconds: float

    @property
    def flags(self) -> str:
        return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in self.settings.items())


def _divisors(number: int, most: float = math.inf) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0 and n <= most]


def _splits_of_a_llama(cfg: Any, gpus: int, per_machine: int) -> Iterator[dict[str, Any]]:
    for tp in _divisors(gpus, per_machine):
        for pp in _divisors(gpus // tp, cfg.n_layers):
            cuts = _divisors(gpus // (tp * pp), max(cfg.seq_len / _SHORTEST_PIECE, 2))[1:]
            contexts = [{f"{kind}_parallel_degree": cut} for cut in cuts for kind in ("sep", "context")]
            for context, virtual in itertools.product([{}, *contexts], (1, 2) if pp > 1 else (1,)):
                degrees = {"tensor_parallel_degree": tp, "pipeline_parallel_degree": pp, "virtual_pp_degree": virtual}
                settings: dict[str, Any] = {name: degree for name, degree in degrees.items() if degree > 1}
                if tp > 1:
                    settings["sequence_parallel"] = True  # less memory, for the same traffic
                yield settings | context


def _splits_of_experts(cfg: Any, gpus: int, per_machine: int) -> Iterator[dict[str, Any]]:
    for pp in _divisors(gpus, cfg.n_layers):
        for ep in _divisors(math.gcd(gpus // pp, cfg.n_experts)):
            settings: dict[str, Any] = {"expert_parallel_degree": ep}
            if pp > 1:
                settings["pipeline_parallel_degree"] = pp
                yield settings | {"pipeline_parallel_config": "use_dualpipev"}
            yield settings


def _candidates(cfg: Any, gpus: int, per_machine: int) -> Iterator[dict[str, Any]]:
    splits = _splits_of_experts if isinstance(cfg, moe_ep.Config) else _splits_of_a_llama
    for split in splits(cfg, gpus, per_machine):
        shardings: list[dict[str, Any]] = [{"sharding": "stage1"}]
        if "pipeline_parallel_degree" not in split and gpus > 1:  # In a pipeline, all stages of sharding are alike.
            shardings += [{"sharding": "stage2"}, {"sharding": "stage3"}]
        if gpus > per_machine and not set(split) - {"expert_parallel_degree"}:
            shardings.append({"sharding": "stage3", "sharding_parallel_degree": per_machine})
        for sharding in shardings:
            yield split | sharding
            yield split | sharding | {"recompute": True}


def _best_of_a_layout(base: Any, settings: dict[str, Any], gpus: int, machine: argparse.Namespace) -> _Plan | None:
    """With its fastest --batch-size that fits, or else with the smallest. None if the script would refuse it."""
    script: Any = sys.modules[type(base).__module__]
    cfg = copy.copy(base)
    vars(cfg).update(settings)
    try:
        layout = script.checked_layout(cfg, gpus)
    except common.UserError:
        return None
    if layout.data_ranks == 1 and not getattr(layout, "context_ranks", 1) > 1 and cfg.sharding != "stage1":
        return None  # There is nothing to shard over, so one row says it all.
    fewest_passes = 2 * layout.pp if getattr(cfg, "_dualpipev", False) else layout.pp
    share = math.ceil(cfg.global_batch_size / layout.data_ranks)
    room = common.usable_memory(1e9 * machine.gpu_memory, on_gpu=True)

    best = None
    for samples in _divisors(share, share / fewest_passes):
        memory = script.estimate_memory(cfg, layout, samples)
        if best and memory.total > room:
            break
        middle = type(layout)(**vars(layout) | {"rank": (layout.pp - 1) // 2 * gpus // layout.pp})
        transfers = _transfers(cfg, middle, samples)  # A stage in the middle sends both ways.
        idle = _idle_share(cfg, layout, samples)
        tokens = _passes(cfg, layout, samples) * samples * layout.data_ranks * cfg.seq_len  # with any padding
        operations = tokens * script.flops_per_token(cfg) * (_RECOMPUTE_COST if cfg.recompute else 1)
        operations *= _COST_OF_A_CUT ** sum(getattr(layout, axis, 1) > 1 for axis in ("tp", "pp", "ring", "sep", "ep"))
        computing = operations / (gpus * machine.tflops * 1e12 * _EFFICIENCY)
        seconds = _step_seconds(computing, transfers, machine) / (1 - idle)
        if not best or seconds <= best.seconds * 1.001:
            sent = sum(transfer.sent for transfer in transfers)
            best = _Plan(settings | {"batch-size": samples}, memory, memory.total <= room, sent, idle, seconds)
    return best


def _step_seconds(computing: float, transfers: list[_Transfer], machine: argparse.Namespace) -> float:
    hidden = 0.0
    exposed = 0.0
    for transfer in transfers:
        speed = machine.link_speed if transfer.span <= machine.gpus_per_machine else machine.network_speed
        if transfer.overlaps:
            hidden += transfer.sent / (1e9 * speed)
        else:
            exposed += transfer.sent / (1e9 * speed)
    return max(computing, hidden) + exposed


def _plans(cfg: Any, gpus: int, machine: argparse.Namespace) -> list[_Plan]:
    """Those that fit, the fastest first; then the others, the smallest first."""
    usual = max(gpus, _USUAL_STEP // cfg.seq_len)
    cfg.global_batch_size = machine.global_batch_size or min(8 * gpus, usual)
    found = [_best_of_a_layout(cfg, one, gpus, machine) for one in _candidates(cfg, gpus, machine.gpus_per_machine)]
    plans = [plan for plan in found if plan]
    fitting = sorted((plan for plan in plans if plan.fits), key=lambda plan: (plan.seconds, plan.sent))
    return fitting + sorted((plan for plan in plans if not plan.fits), key=lambda plan: plan.memory.total)


#####################################
# The command line
#####################################


def _read_model(name: str, seq_len: int, dtype: str) -> Any:
    """The settings of the script that trains this model, as they would be on a GPU. No weights are read."""
    argv = ["--seq-len", str(seq_len), "--dtype", dtype, "--device", "cuda", "--compile"]
    argv += ["--model_name_or_path", name, "--out-dir", common.scratch_file()]
    cfg: Any = llama_fsdp.Config.parse(argv=argv)
    if name in cfg.PRESETS:
        return cfg
    path = common.locate(name, cfg, ["config.json"])
    about = common.read_config(path / "config.json" if path.is_dir() else path)
    has_experts = about.get("model_type") in moe_ep.Config.MODEL_TYPES or about.get("script") == "moe_ep"
    script: Any = moe_ep if has_experts else llama_fsdp
    cfg = script.Config.parse(argv=[*argv, "--preset", next(iter(script.Config.PRESETS))])
    script._adopt_shape(cfg, common.SavedModel(path, about, path), name, with_weights=False)
    cfg.settle()
    return cfg


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text}")


def _count(text: str) -> int:
    if _positive(text) % 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text}")
    return int(float(text))


def _parse() -> argparse.Namespace:
    parser = common._Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags: dict[str, dict[str, Any]] = {
        "model-name-or-path": dict(required=True, help="a Hugging Face config.json, folder or Hub name"),
        "gpus": dict(required=True, type=_count),
        "gpu-memory": dict(required=True, type=_positive, help="GB of each"),
        "seq-len": dict(required=True, type=_count, help="tokens in a window"),
        "global-batch-size": dict(type=_count, help="windows in a step (else 8 per GPU, up to 4M tokens)"),
        "gpus-per-machine": dict(type=_count, default=8, help="[8]"),
        "link-speed": dict(type=_positive, default=200, help="GB/s that a GPU sends within its machine [200]"),
        "network-speed": dict(type=_positive, default=25, help="GB/s that a GPU sends to other machines [25]"),
        "tflops": dict(type=_positive, default=989, help="a GPU's peak in half precision [989, an H100's]"),
        "dtype": dict(choices=["bfloat16", "float16", "float32"], default="bfloat16"),
        "tokens": dict(type=_positive, help="to train on, for the time of the whole run"),
        "json": dict(action="store_true", help="print all layouts as JSON"),
    }
    for name, options in flags.items():
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **options)
    return parser.parse_args()


def _as_json(plan: _Plan, fixed: str) -> dict[str, Any]:
    return {
        "flags": f"{plan.flags} {fixed}",
        "fits": plan.fits,
        "memory_bytes": round(plan.memory.total),
        "sent_bytes": round(plan.sent),
        "memory": {name: round(size) for name, size in vars(plan.memory).items()},
        "idle_share": plan.idle,
        "step_seconds": plan.seconds,
    }


def _in_short(plan: _Plan) -> str:
    names = {
        "tensor_parallel_degree": "TP",
        "pipeline_parallel_degree": "PP",
        "virtual_pp_degree": "virtual",
        "sep_parallel_degree": "Ulysses",
        "context_parallel_degree": "ring",
        "expert_parallel_degree": "EP",
        "sharding_parallel_degree": "within",
        "batch-size": "batch",
    }
    parts = []
    for name, value in plan.settings.items():
        if name in names:
            parts.append(f"{names[name]} {value}")
        elif name != "sequence_parallel":
            parts.append(name if value is True else value.removeprefix("use_"))
    return ", ".join(parts)


def _print_table(plans: list[_Plan]) -> None:
    print("fits  weights  grads  optim.  activ.  logits   total     sent  idle   step  layout")
    for plan in plans[:_SHOWN]:
        sizes = "".join(f"{size / 1e9:>8.1f}" for size in [*vars(plan.memory).values(), plan.memory.total])
        fits = "yes" if plan.fits else "no"
        print(f"{fits:<4}{sizes}{plan.sent / 1e9:>9.1f}{plan.idle:>6.0%}{plan.seconds:>6.1f}s  {_in_short(plan)}")
    print(f"{sum(plan.fits for plan in plans)} of {len(plans)} layouts fit; --json lists them all.")


def _print_assumptions(machine: argparse.Namespace) -> None:
    usable = common.usable_memory(machine.gpu_memory, on_gpu=True)
    print(f"Estimates, in GB per rank and step. Tensors may fill {usable:.0f} GB of each GPU's {machine.gpu_memory:g}.")
    print(
        f"Times assume {_EFFICIENCY:.0%} of {machine.tflops:g} TFLOP/s, {machine.link_speed:g} GB/s within a machine "
        f"of {machine.gpus_per_machine} and {machine.network_speed:g} between machines,\n"
        f"that each way of cutting the model costs {_COST_OF_A_CUT - 1:.0%}, "
        "and that only FSDP's and the ring's traffic overlaps the arithmetic."
    )


def _command(cfg: Any, flags: str, machine: argparse.Namespace) -> str:
    machines = math.ceil(machine.gpus / machine.gpus_per_machine)
    launcher = f"torchrun --nproc_per_node {machine.gpus}"
    if machines > 1:
        launcher = f"torchrun --nnodes {machines} --node-rank $NODE --master-addr $FIRST"
        launcher += f" --nproc_per_node {machine.gpus_per_machine}"
    model = shlex.quote(machine.model_name_or_path)
    return f"{launcher} {cfg.SCRIPT}.py --model_name_or_path {model} {flags}"


def _print_what_it_takes(cfg: Any, machine: argparse.Namespace) -> None:
    gpus = 2 ** machine.gpus.bit_length()
    while gpus <= _MOST_GPUS:
        if any(plan.fits for plan in _plans(cfg, gpus, machine)):
            print(f"Nothing fits on {machine.gpus} GPUs. It would take {gpus}: plan again with --gpus {gpus}.")
            return
        gpus *= 2
    print(f"Nothing fits, even on {_MOST_GPUS:,} GPUs. It takes a shorter --seq-len, or more --gpu-memory.")


def main() -> None:
    with common.plain_errors():
        machine = _parse()
        if machine.gpus > machine.gpus_per_machine and machine.gpus % machine.gpus_per_machine:
            raise common.UserError(f"--gpus {machine.gpus} doesn't fill whole machines. Give --gpus-per-machine.")
        cfg = _read_model(machine.model_name_or_path, machine.seq_len, machine.dtype)
        plans = _plans(cfg, machine.gpus, machine)
        fixed = f"--global-batch-size {cfg.global_batch_size} --seq-len {cfg.seq_len}"
        if machine.dtype != "bfloat16":
            fixed += f" --dtype {machine.dtype}"
        if machine.json:
            print(json.dumps([_as_json(plan, fixed) for plan in plans], indent=1))
            return

        parameters = sys.modules[type(cfg).__module__].count_parameters(cfg)
        print(
            f"{parameters:,} parameters on {machine.gpus} GPUs, {cfg.global_batch_size} x {cfg.seq_len} tokens a step"
        )
        _print_assumptions(machine)
        _print_table(plans)
        if not plans or not plans[0].fits:
            _print_what_it_takes(cfg, machine)
            return
        if machine.tokens:
            steps = math.ceil(machine.tokens / (cfg.global_batch_size * cfg.seq_len))
            print(
                f"{machine.tokens:,.0f} tokens are {steps:,} steps: about {steps * plans[0].seconds / 3600:,.1f} hours."
            )
            fixed += f" --max_steps {steps}"
        print("The best, to which you add --data or --input_dir, and for the model's weights --continue_training:")
        print(_command(cfg, f"{plans[0].flags} {fixed}", machine))


if __name__ == "__main__":
    main()
