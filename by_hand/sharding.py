"""Sharding by hand: ZeRO's three stages, which FSDP is built on.

    torchrun --nproc_per_node 4 by_hand/sharding.py

In data parallelism, all N ranks store the same tensors and take the same optimizer step. Here each rank owns
1/N of the rows of every weight, and updates only those. Each stage then stops storing one more thing whole.
With P bytes of weights, and m forward and backward passes in a step, a rank:

              holds weights   gradients   momentum     and sends, in units of (N - 1)/N x P
    stage 1         P             P         P/N        2        one reduce-scatter, one all-gather
    stage 2         P            P/N        P/N        m + 1    a reduce-scatter in every pass
    stage 3        P/N           P/N        P/N        3m       and two all-gathers in every pass

The optimizer is SGD with momentum. AdamW would hold twice the state, and would hide a wrongly scaled gradient.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

DIM = 48  # divides by 2, 3 and 4, so that the shards are equal
LAYERS = 3
BATCH_SIZE = 12  # of all ranks together, in one pass
PASSES = 2  # in a step; their gradients add up
STEPS = 3
TOLERANCE = 1e-5  # float32 sums round differently in a different order

traffic: Counter[str] = Counter()  # what this rank has sent


def initial_weights() -> list[Tensor]:
    torch.manual_seed(123)  # the same on every rank
    return [torch.randn(DIM, DIM) / DIM**0.5 for _ in range(LAYERS)]


def whole_batches(step: int) -> Tensor:
    generator = torch.Generator().manual_seed(step)
    return torch.randn(PASSES, BATCH_SIZE, DIM, generator=generator)


def make_optimizer(weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(weights, lr=0.5, momentum=0.9)


def my_rows(whole: Tensor) -> Tensor:
    """This rank's shard, as a view: to change it is to change the whole."""
    return whole.chunk(dist.get_world_size())[dist.get_rank()]


# The two halves of an all-reduce. They send as many bytes as the ring in all_reduce.py, but in one hop.


def exchange(outgoing: Tensor) -> Tensor:
    """Send outgoing[r] to rank r. Entry r of the result is what rank r sent here."""
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing)
    stays_here = outgoing[dist.get_rank()]
    traffic["bytes"] += outgoing.nbytes - stays_here.nbytes
    return incoming


def reduce_scatter(whole: Tensor) -> Tensor:
    """From everyone's whole gradient to my rows of their average."""
    shards = whole.view(dist.get_world_size(), -1, DIM)  # (N, DIM / N, DIM)
    return exchange(shards).mean(dim=0)  # (DIM / N, DIM)


def all_gather(shard: Tensor) -> Tensor:
    """From everyone's rows to the whole weight."""
    copies = shard.repeat(dist.get_world_size(), 1, 1)  # (N, DIM / N, DIM)
    return exchange(copies).flatten(0, 1)  # (DIM, DIM)


# One layer's storage, in each stage. Stages 2 and 3 list only what they change.


class Stage1:
    """Shard the optimizer's state: the optimizer sees only self.shard, so it keeps momentum only for that."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.gradient = torch.zeros_like(weight)
        self.shard = my_rows(self.weight)

    def whole_weight(self) -> Tensor:
        return self.weight

    def add_gradient(self, gradient: Tensor) -> None:
        self.gradient += gradient

    def shard_gradient(self) -> Tensor:
        return reduce_scatter(self.gradient)

    def share_update(self) -> None:
        self.weight.copy_(all_gather(self.shard))  # the other ranks have updated the other rows


class Stage2(Stage1):
    """Shard the gradient too. There is nowhere to add up a whole one, so each is scattered at once."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.gradient = torch.zeros_like(my_rows(weight))
        self.shard = my_rows(self.weight)

    def add_gradient(self, gradient: Tensor) -> None:
        self.gradient += reduce_scatter(gradient)

    def shard_gradient(self) -> Tensor:
        return self.gradient


class Stage3(Stage2):
    """Shard the weight too. It is gathered for each use, and freed straight after."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = my_rows(weight).clone()  # a view would keep the whole weight in memory
        self.gradient = torch.zeros_like(self.weight)
        self.shard = self.weight

    def whole_weight(self) -> Tensor:
        return all_gather(self.shard)

    def share_update(self) -> None:
        pass  # the next forward pass gathers the new rows anyway


def forward_and_backward(layers: list[Stage1], batch: Tensor) -> None:
    """Each layer is tanh(x @ W.T), and the model learns to return its input.

    Backward is written out because autograd would keep every whole weight from forward until backward.
    """
    x = batch  # (batch, DIM)
    saved = []
    for layer in layers:
        y = torch.tanh(x @ layer.whole_weight().T)
        saved.append((x, y))
        x = y

    grad = 2 * (x - batch) / batch.numel()  # of the mean squared error
    for layer in reversed(layers):
        x, y = saved.pop()
        grad = grad * (1 - y**2)  # back through tanh
        layer.add_gradient(grad.T @ x)  # (DIM, DIM)
        grad = grad @ layer.whole_weight()  # (batch, DIM), for the layer before


def train(layers: list[Stage1], optimizer: torch.optim.Optimizer) -> None:
    for step in range(STEPS):
        for layer in layers:
            layer.gradient.zero_()
        for batch in whole_batches(step):
            forward_and_backward(layers, my_rows(batch))
        for layer in layers:
            layer.shard.grad = layer.shard_gradient()
        optimizer.step()
        optimizer.zero_grad()
        for layer in layers:
            layer.share_update()


# The check. The lesson ends here.


def plain_model() -> nn.Sequential:
    model = nn.Sequential()
    for weight in initial_weights():
        linear = nn.Linear(DIM, DIM, bias=False)
        linear.weight = nn.Parameter(weight)
        model.append(nn.Sequential(linear, nn.Tanh()))
    return model


def reference_weights(with_fsdp: bool) -> Tensor:
    """Train with autograd: on one process, or with PyTorch's FSDP2."""
    model = plain_model()
    if with_fsdp:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in model:
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)

    optimizer = make_optimizer(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        for batch in whole_batches(step):
            x = my_rows(batch) if with_fsdp else batch
            nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()

    weights = [w.full_tensor() if isinstance(w, DTensor) else w for w in model.parameters()]
    return torch.stack(weights).detach()


def bytes_held(tensors: Iterable[Tensor]) -> int:
    """The memory behind the tensors, so that a view counts as all that it keeps alive."""
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def from_all_ranks(value: float) -> Tensor:
    values = torch.zeros(dist.get_world_size(), dtype=torch.float64)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return values


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def report(label: str, finding: str, ok: bool) -> bool:
    mark = "ok" if ok else "WRONG"
    say(f"  {mark:<5} {label:<24} {finding}")
    return ok


def same_values(label: str, ours: Tensor, theirs: Tensor) -> bool:
    my_difference = (ours - theirs).abs().max().item()
    difference = from_all_ranks(my_difference).max().item()
    return report(label, f"differs by {difference:.1e}", difference <= TOLERANCE)


def same_count(label: str, my_count: int, my_formula: int) -> bool:
    counts = from_all_ranks(my_count).long().tolist()
    formulas = from_all_ranks(my_formula).long().tolist()
    return report(label, f"{counts}, formula {formulas}", counts == formulas)


def check() -> bool:
    alone = reference_weights(with_fsdp=False)
    pytorchs = reference_weights(with_fsdp=True)

    n = dist.get_world_size()
    p = alone.nbytes
    unit = (n - 1) * p // n
    formulas = {  # the table at the top
        Stage1: {"weights": p, "gradients": p, "state": p // n, "sent": 2 * unit},
        Stage2: {"weights": p, "gradients": p // n, "state": p // n, "sent": (PASSES + 1) * unit},
        Stage3: {"weights": p // n, "gradients": p // n, "state": p // n, "sent": 3 * PASSES * unit},
    }

    say(f"N = {n} ranks, P = {p} bytes of weights, m = {PASSES} passes. Lists have one entry per rank.")
    results = []
    for stage, formula in formulas.items():
        traffic.clear()
        layers = [stage(weight) for weight in initial_weights()]
        optimizer = make_optimizer([layer.shard for layer in layers])
        train(layers, optimizer)

        sent = traffic["bytes"] // STEPS
        weights = bytes_held(layer.weight for layer in layers)
        gradients = bytes_held(layer.gradient for layer in layers)
        state = sum(bytes_held(tensors.values()) for tensors in optimizer.state.values())
        ours = torch.stack([layer.whole_weight() for layer in layers])

        say(stage.__name__)
        results += [
            same_values("weights vs one process", ours, alone),
            same_values("weights vs FSDP2", ours, pytorchs),
            same_count("bytes of weights", weights, formula["weights"]),
            same_count("bytes of gradients", gradients, formula["gradients"]),
            same_count("bytes of optimizer state", state, formula["state"]),
            same_count("bytes sent per step", sent, formula["sent"]),
        ]
    return all(results)


def main() -> None:
    if os.environ.get("WORLD_SIZE") not in ("2", "3", "4"):
        print(f"error: this needs 2, 3 or 4 ranks. Run: torchrun --nproc_per_node 4 {sys.argv[0]}", file=sys.stderr)
        sys.exit(2)
    dist.init_process_group("gloo")
    passed = check()  # the same on every rank
    say("PASS" if passed else "FAIL")
    dist.barrier()  # no rank hangs up while another is still talking
    dist.destroy_process_group()
    # Not sys.exit: PyTorch's engines can keep gloo's threads alive, and those can abort Python's own shutdown.
    os._exit(0 if passed else 1)


if __name__ == "__main__":
    main()
