"""Train word2vec's CBOW on any number of processes, with DistributedDataParallel.

    torchrun --nproc_per_node 4 cbow_ddp.py
    python cbow_ddp.py neighbors king - man + woman
    python cbow_ddp.py eval --data questions-words.txt wordsim353.tsv
    python cbow_ddp.py export --to vectors.bin     # word2vec's format

CBOW averages the embeddings around a word, and predicts that word from them. Its samples are centre
positions. The outline is that of gpt_ddp.py, and lines marked DDP are all that distribution adds.
"""

import json
import math
import os
import unicodedata
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import regex
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

import common
from common import END_OF_TEXT, IGNORE, UserError, setting

#####################################
# Settings
#####################################

# fmt: off
_WORDS = dict(tokenizer="words", split="99,1", batch_size=65536, min_lr=0.0, lr_schedule="trapezoid", adam_beta1=0.7,
              adam_beta2=0.999, grad_clip=0.0, eval_interval=200, save_interval=500)
_PRESETS: dict[str, dict[str, Any]] = {
    "word2vec": dict(_WORDS, epochs=5, negatives=2, global_batch_size=65536, lr=0.03, weight_decay=0.1),
    "laptop":   dict(_WORDS, epochs=30, emb_dim=64, global_batch_size=16384, lr=0.02, weight_decay=0.7),
    "minimind": dict(tokenizer="words", split="99,1", emb_dim=768, loss="softmax", subsample=0.0, seed=1337,
                     weigh_by_distance=False, wrap_documents=True, global_batch_size=256 * 8, batch_size=256,
                     epochs=3, lr=5e-4, weight_decay=0.01, adam_beta2=0.999),
}
# fmt: on


@dataclass
class Config(common.Settings):
    """the model and its windows"""

    SCRIPT = "cbow_ddp"
    COMMANDS = ("train", "neighbors", "eval", "export")
    TAKES_WORDS = "neighbors"
    PRESETS = _PRESETS
    # The names that MiniMind's embedding trainer uses.
    ALIASES = {"data_path": "data", "learning_rate": "lr", "dim": "emb_dim"}
    NO_EFFECT = ("max_seq_len", "num_workers", "ddp", "local_rank")

    tokenizer: str = setting("", "words, gpt2, bytes, a tokenizer.json or its folder, or a Hub name")
    vocab_size: int = setting(0, "with words: keep the N commonest; with gpt2: its first N-1, plus end-of-text")
    emb_dim: int = setting(100, "size of a vector", fixed=True)
    window_size: int = setting(5, "words of context on each side", fixed=True)
    weigh_by_distance: bool = setting(True, "nearer words count more in the average", fixed=True)
    loss: Literal["negative", "softmax"] = setting("negative", "negative sampling, or the full softmax", fixed=True)
    negatives: int = setting(5, "random words per centre, with --loss negative", fixed=True)
    min_count: int = setting(5, "with --tokenizer words: drop rarer words", fixed=True)
    subsample: float = setting(1e-3, "thin out words above this frequency; 0 for none", zero=True, fixed=True)
    wrap_documents: bool = setting(False, "start each document with the tokenizer's begin token", fixed=True)
    accumulation_steps: int = setting(0, "passes per rank and step; sets --global-batch-size when a run begins")
    profile: bool = setting(False, "trace a few steps, and print where their time goes")
    to: str = setting("", "the file that export writes: binary if it ends in .bin, else text")


#####################################
# The data
#####################################

_IDEOGRAPH = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
_LETTERS = rf"[\p{{L}}\p{{M}}\p{{N}}--[{_IDEOGRAPH}]]++"
_WORD = regex.compile(rf"{_LETTERS}(?:'{_LETTERS})*+|[{_IDEOGRAPH}]|{regex.escape(END_OF_TEXT)}", regex.V1)


def split_words(text: str) -> list[str]:
    """Lower-cased runs of letters and digits. Each Chinese or Japanese character is a word."""
    return _WORD.findall(unicodedata.normalize("NFC", text).lower().replace("’", "'"))


class WordTokenizer:
    """Ids for whole words, the commonest first. Other words are dropped; the last id only ends documents."""

    def __init__(self, words: list[str]) -> None:
        self.words, self.pieces = words, [word.encode() for word in words]
        self.ids = {word: i for i, word in enumerate([*words, END_OF_TEXT])}
        self.eot, self.vocab_size, self.fingerprint = len(words), len(words) + 1, common.digest(words)

    @classmethod
    def from_corpus(cls, cfg: Config) -> "WordTokenizer":
        """Counts the words once per machine: the ranks that come later find the list in the cache."""
        if any(map(common.is_token_file, cfg.files)):
            raise UserError("token files hold ids, not words. Name the --tokenizer that made them.")
        path = cfg.cache / "words" / f"{common.digest(common.text_fingerprint(cfg.files, cfg), cfg.min_count)}.json"
        with common.cache_lock(path):
            if not path.exists():
                counts: Counter[str] = Counter()
                for block in common.read_blocks(cfg.files, cfg, Counter()):
                    counts.update(split_words(block))
                del counts[END_OF_TEXT]
                common.write_json(path, [word for word, count in counts.most_common() if count >= cfg.min_count])
        if len(words := json.loads(path.read_bytes())[: cfg.vocab_size or None]) < 2:
            raise UserError(
                f"{cfg.data[0]} has no two words seen {cfg.min_count} times. Add text, or lower --min-count."
            )
        return cls(words)

    def encode(self, text: str) -> np.ndarray:
        return np.array([i for i in map(self.ids.get, split_words(text)) if i is not None], np.uint32)

    def save(self, folder: Path) -> None:
        common.write_json(folder / "words.json", self.words)


Tokenizer = WordTokenizer | common.Tokenizer


def _count_tokens(tokens: common.Tokens, vocab_size: int) -> Tensor:
    """How often each id occurs; in a huge corpus, in an even sample of it."""
    counts = torch.zeros(vocab_size + 1, dtype=torch.long)
    for block in common.held_out(math.ceil(len(tokens) / 2**16), 512):
        ids = tokens.windows(block * 2**16, 2**16)
        counts += torch.bincount(ids[ids != IGNORE], minlength=len(counts))
    return counts[:vocab_size]


# One forward pass: windows (centres, 2 x window + 1), with IGNORE for a missing neighbour; and (centres, negatives).
Batch = tuple[Tensor, ...]


class CBOWDataset(Dataset[list[Batch]]):
    """Every position as a centre. Neighbouring windows overlap, so we shuffle spans of text, not positions."""

    def __init__(self, tokens: common.Tokens, counts: Tensor, cfg: Config, subsample: float) -> None:
        self.tokens, self.cfg, self.span = tokens, cfg, math.gcd(cfg.global_batch_size, 128)
        self.spans_per_step = cfg.global_batch_size // self.span
        frequency = counts.clamp(min=1).numpy() / int(counts.sum())
        keep = np.sqrt(subsample / frequency) + subsample / frequency if subsample else np.ones(len(counts))
        self.keep = np.append(keep, 0.0)  # word2vec's chance of keeping a word; past the vocabulary, none
        # To draw negatives, pick a place in a table that lists each id in proportion to its count ** 0.75.
        shares = np.cumsum(counts.numpy() ** 0.75)
        ends = (shares / shares[-1] * max(32 * len(counts), 2**16)).round().astype(np.int64)
        self.noise = np.arange(len(counts), dtype=np.int32).repeat(np.diff(ends, prepend=0))

    def __len__(self) -> int:
        return math.ceil(len(self.tokens) / self.span)

    def _survivors(self, spans: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The spans and their margins after subsampling, end to end: ids, segments, and positions (-1 in a margin)."""
        margin = 4 * self.cfg.window_size  # wide enough to hold a window after thinning
        positions = spans[:, None] * self.span + np.arange(-margin, self.span + margin)
        ids = self.tokens.windows(positions[:, 0], positions.shape[1]).numpy().clip(min=-1)
        # DDP: what is drawn for a position depends on it and the epoch, and so not on the batch or the rank.
        coins = common.scramble(positions, self.cfg.seed, epoch).astype(np.uint32) / 2**32  # from 0 to 1
        kept = coins < self.keep[ids]
        # A segment is one document's part of one span. No window reaches out of its segment.
        document = np.searchsorted(self.tokens.document_ends, positions[kept], side="right")
        positions[:, :margin] = positions[:, -margin:] = -1
        return ids[kept], document * len(spans) + kept.nonzero()[0], positions[kept]

    def __getitem__(self, key: tuple[np.ndarray, int]) -> list[Batch]:
        """The centres of some spans in some epoch, in passes of at most --batch-size."""
        (spans, epoch), reach = key, self.cfg.window_size
        ids, segments, positions = self._survivors(spans, epoch)
        # Lay the segments out with a window's worth of IGNORE between them. A window is then a plain slice.
        # With a window of 1, "a b c" and "d e" become  . a b c . d e .  and give .ab abc bc. .de de.
        starts_segment = np.diff(segments, prepend=-1) != 0
        places = np.arange(len(ids)) + reach * starts_segment.cumsum()
        row = np.full(places.max(initial=reach) + reach + 1, IGNORE, np.int32)
        row[places] = ids
        is_centre = (positions >= 0) & ((row[places - 1] != IGNORE) | (row[places + 1] != IGNORE))
        windows = sliding_window_view(row, 2 * reach + 1)[places[is_centre] - reach]
        draws = [common.scramble(positions[is_centre], self.cfg.seed, epoch, i) for i in range(self.cfg.negatives)]
        negatives = self.noise[np.stack(draws, 1) % np.uint64(len(self.noise))]
        passes = math.ceil(len(spans) * self.span / self.cfg.batch_size)  # DDP: as many on every rank
        return list(zip(*(torch.from_numpy(part).tensor_split(passes) for part in (windows, negatives)), strict=True))


def my_share(spans: np.ndarray) -> np.ndarray:
    """DDP: this rank's spans. Padding gives all ranks the same number."""
    return common.deal(spans, dist.get_world_size(), len(spans))[dist.get_rank(), 0]


def create_dataloader(dataset: CBOWDataset, cfg: Config, first_step: int) -> DataLoader[Any]:
    """One item per optimizer step: this rank's passes."""
    size = dataset.spans_per_step
    sampler = (
        (my_share(common.global_batch(step, len(dataset), size, cfg.seed)), step // math.ceil(len(dataset) / size))
        for step in range(first_step, cfg.max_steps)
    )
    return DataLoader(dataset, batch_size=None, sampler=sampler)


#####################################
# The model
#####################################


class CBOWModel(nn.Module):
    closeness: Tensor
    counts: Tensor

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.loss, self.centre = cfg.loss, cfg.window_size
        self.embedding = nn.Embedding(cfg.vocab_size, cfg.emb_dim)  # the word vectors
        self.output = nn.Linear(cfg.emb_dim, cfg.vocab_size, bias=False)
        nn.init.xavier_uniform_(self.embedding.weight)
        nn.init.xavier_uniform_(self.output.weight)
        self.register_buffer("counts", torch.zeros(cfg.vocab_size, dtype=torch.long))
        distance = torch.arange(-cfg.window_size, cfg.window_size + 1).abs()
        closeness = cfg.window_size + 1.0 - distance if cfg.weigh_by_distance else 1.0
        self.register_buffer("closeness", closeness * (distance > 0), persistent=False)  # 1 2 3 4 5 0 5 4 3 2 1

    def forward(self, windows: Tensor, negatives: Tensor) -> Tensor:
        """The sum of the centres' losses."""
        weights = self.closeness * (windows != IGNORE)
        weights /= weights.sum(1, keepdim=True)
        context = _Average.apply(self.embedding.weight, windows.clamp(min=0), weights)  # (centres, emb_dim)
        targets = windows[:, self.centre, None]
        if self.loss == "softmax":  # Which word of the whole vocabulary is it?
            return common.chunked_loss(context, self.output.weight, targets.long())
        # Negative sampling asks less: is it this word, yes or no? Yes for the centre, no for random words.
        scores = _Scores.apply(context, self.output.weight, torch.cat([targets, negatives], 1))
        return F.softplus(-scores[:, 0]).sum() + (F.softplus(scores)[:, 1:] * (negatives != targets)).sum()


# The rest of this section is for speed alone: two plain expressions, with their gradients written out.


def _weighted_sum(table: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """(table[ids] * weights[:, :, None]).sum(1), without holding table[ids]."""
    return F.embedding_bag(ids, table, per_sample_weights=weights, mode="sum")


def _weighted_sum_grad(rows: Tensor, ids: Tensor, weights: Tensor, vocab_size: int) -> Tensor:
    """Its gradient: a table in which weights[n, k] * rows[n] has been added to row ids[n, k].

    Sorted by id, that is a weighted sum too. Autograd would add the terms one by one, three times slower.
    """
    order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=vocab_size)
    shares = weights.flatten().index_select(0, order)
    return F.embedding_bag(
        order // ids.shape[1], rows, counts.cumsum(0) - counts, per_sample_weights=shares, mode="sum"
    )


class _Average(torch.autograd.Function):
    """_weighted_sum, with our own gradient."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ctx.saved = ids, weights, len(table)
        return _weighted_sum(table, ids, weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _weighted_sum_grad(grads[0], *ctx.saved), None, None


class _Scores(torch.autograd.Function):
    """(x @ table.T).gather(1, ids), without the scores of all the other words."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(x, table, ids)
        size = 1024 if x.is_cpu else 2**16  # What is looked up should stay in the CPU's cache.
        parts = zip(x.split(size), ids.split(size), strict=True)
        return torch.cat([F.embedding(words, table).mul_(rows[:, None]).sum(2) for rows, words in parts])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, table, ids = ctx.saved_tensors
        return _weighted_sum(table, ids, grads[0]), _weighted_sum_grad(x, ids, grads[0], len(table)), None


#####################################
# Distributed set-up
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


def wrap_in_ddp(model: CBOWModel, example: Batch) -> Any:
    """DDP: copy rank 0's weights to all, and average the gradients during every backward pass."""
    if dist.get_world_size() == 1:
        return model
    ddp_model = DDP(model, gradient_as_bucket_view=True)
    # DDP sends gradients in buckets, which it rearranges after its first pass. That changes the rounding,
    # so get it over with now: a resumed run then matches an unbroken one bit for bit.
    ddp_model(*(tensor[:1].to(model.counts.device) for tensor in example)).backward()
    return ddp_model


#####################################
# Training
#####################################


@torch.profiler.record_function("forward")
def calc_loss_batch(batch: Batch, model: nn.Module, cfg: Config, device: torch.device) -> Tensor:
    with common.autocast(cfg, device):
        return model(*(tensor.to(device) for tensor in batch))


@torch.no_grad()
def evaluate_model(model: CBOWModel, dataset: CBOWDataset, cfg: Config, limit: float = math.inf) -> dict[str, Any]:
    """Score each centre once, or an evenly spaced `limit` of them, always with the same draws."""
    spans, per_batch = common.held_out(len(dataset), limit / dataset.span), 2**14 // dataset.span
    loss_sum, centres = 0.0, 0
    for start in range(0, len(spans), per_batch):
        for batch in dataset[my_share(spans[start : start + per_batch]), 0]:
            loss_sum += calc_loss_batch(batch, model, cfg, model.counts.device).item()
            centres += len(batch[0])
    return common.scores(*sum_over_ranks(loss_sum, centres, 0))  # DDP: each rank has scored its share


def save_embeddings(model: CBOWModel, cfg: Config, ending: str) -> Path:
    """As the state dict of an nn.Embedding, under the name that MiniMind's trainer gives it."""
    path = Path(cfg.out_dir, f"word2vec_embedding_dim{cfg.emb_dim}_vocab{cfg.vocab_size}_{ending}.pth")
    if dist.get_rank() == 0:
        common.save_tensors(path, {"weight": model.embedding.weight.detach().cpu()})
    dist.barrier()  # DDP: a rank that left now would have rank 0 killed as it writes
    return path


def train(model: CBOWModel, tokenizer: Tokenizer, cfg: Config, device: torch.device) -> None:
    world_size = dist.get_world_size()
    train_tokens, val_tokens = common.load_split(cfg, tokenizer, 2 * cfg.window_size + 1)
    model.counts.copy_(counts := _count_tokens(train_tokens, cfg.vocab_size))
    dataset, val_set = (CBOWDataset(tokens, counts, cfg, cfg.subsample) for tokens in (train_tokens, val_tokens))
    steps_per_epoch = math.ceil(len(dataset) / dataset.spans_per_step)
    run = common.Run(cfg, tokenizer, train_tokens.fingerprint, steps_per_epoch)
    optimizer = common.adamw(cfg, model.parameters())
    # In float16 the scaler keeps small gradients above 0. Otherwise it passes backward() and step() through.
    scaler = torch.GradScaler(device.type, enabled=cfg.dtype == "float16")
    if checkpoint := load_checkpoint(run):
        model.load_state_dict(checkpoint.pop("model_state_dict"))
        common.restore_optimizers([optimizer], scaler, checkpoint.pop("optimizer_state_dict"))
    ddp_model = wrap_in_ddp(model, dataset[np.arange(1), 0][0])

    def train_step(passes: list[Batch], centres: float, lr: float) -> float:
        model.zero_grad()
        loss_sum = torch.zeros((), device=device)
        for i, batch in enumerate(passes):
            # DDP: backward averages the gradients over the ranks. Until the last pass, no_sync just piles them up.
            is_last = i == len(passes) - 1
            with nullcontext() if is_last or world_size == 1 else ddp_model.no_sync():
                loss = calc_loss_batch(batch, ddp_model, cfg, device)
                # DDP divides by the number of ranks; we want the mean over the global batch's centres.
                scaler.scale(loss * (world_size / centres)).backward()
            loss_sum += loss.detach()
        # DDP: all ranks get the whole batch's loss, so if it isn't finite, all stop together.
        if not math.isfinite(mean_loss := sum_over_ranks(loss_sum)[0] / centres):
            bad = [name for name, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()]
            raise UserError(
                f"the loss is not finite at step {run.step}. Gradients that aren't: {', '.join(bad) or 'none'}. "
                f"The embeddings are in {save_embeddings(model, cfg, 'ERROR')}. Run again with a lower --lr."
            )
        # DDP: all ranks now hold the same gradients, so each takes the same step on its own copy.
        scaler.unscale_(optimizer)
        if cfg.grad_clip:
            nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip)
        common.set_lr(optimizer, lr)
        scaler.step(optimizer)
        scaler.update()
        return mean_loss

    parameters = sum(p.numel() for p in model.parameters())
    run.start(checkpoint, device, world_size, parameters, common.describe_data(cfg, train_tokens, val_tokens))
    if cfg.max_steps < 300 and cfg.preset == "word2vec" and not {"max_steps", "epochs"} & cfg.given:
        common.notice(f"{cfg.max_steps} steps are few for good vectors. For so short a text, try --preset laptop.")

    for passes in run.steps(create_dataloader(dataset, cfg, run.step)):
        # DDP: thinning leaves each rank its own number of centres, so add them up. And all stop if one is told to.
        centres, stopping = sum_over_ranks(sum(len(windows) for windows, _ in passes), run.wants_to_stop)
        lr = common.learning_rate(cfg, run.step)
        loss = train_step(passes, max(centres, 1), lr)
        run.tokens_seen += int(centres)

        if run.due(cfg.log_interval):
            run.log_train(loss, lr)
        if run.due(cfg.eval_interval):
            with run.paused():
                run.log_eval(evaluate_model(model, val_set, cfg, cfg.eval_tokens))
        if run.due(steps_per_epoch):
            with run.paused():
                save_embeddings(model, cfg, f"epoch{math.ceil(run.step / steps_per_epoch)}")
        if run.due(cfg.save_interval) or stopping:
            with run.paused():  # DDP: the copies are alike, so rank 0's is all that we save
                run.save(model.state_dict(), common.optimizer_state([optimizer], scaler))
        if stopping:
            break

    run.finish(evaluate_model(model, val_set, cfg, 16 * cfg.eval_tokens) if run.is_over else None, model)
    if run.is_over and dist.get_rank() == 0:  # DDP: one rank is enough to draw the map
        vectors = Vectors(model, tokenizer)
        vectors.plot(run.folder / "embeddings.png")
        for i in vectors.frequent(200)[::25]:
            common.say(f"{vectors.names[i]:>12}: {', '.join(name for name, _ in vectors.nearest({i: 1}, 6))}")


#####################################
# Using the vectors
#####################################


class Vectors:
    """The embeddings by name. In a name, spaces, % and the bytes of a partial character are written %XX."""

    def __init__(self, model: CBOWModel, tokenizer: Tokenizer) -> None:
        self.raw, self.counts = model.embedding.weight.detach().cpu(), model.counts.cpu()
        self.unit = F.normalize(self.raw)  # so that a dot product is a cosine
        self.ids: dict[str, int] = {}
        for i, piece in enumerate(tokenizer.pieces):
            name = regex.sub(r"[\s%\p{C}]", self._escape, piece.decode(errors="surrogateescape"))
            self.ids[f"{name}%#{i}" if name in self.ids or not name else name] = i  # Two ids may spell one text.
        self.names = list(self.ids)

    @staticmethod
    def _escape(match: Any) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogateescape"))

    def find(self, word: str) -> int | None:
        """In a subword vocabulary, a whole word has a space before it."""
        word = unicodedata.normalize("NFC", word).replace("’", "'")
        spellings = (f"%20{word}", word, f"%20{word.lower()}", word.lower())
        return next((self.ids[name] for name in spellings if name in self.ids), None)

    def frequent(self, count: int) -> list[int]:
        """Common words, leaving out the very commonest: those are grammar."""
        skip = min(100, int(self.counts.count_nonzero()) // 10)
        return self.counts.argsort(descending=True, stable=True)[skip : skip + count].tolist()

    def nearest(self, signs: dict[int, int], count: int) -> list[tuple[str, float]]:
        """The words closest to a sum of words, each added (1) or subtracted (-1)."""
        query = torch.tensor([*signs.values()], dtype=torch.float32) @ self.unit[[*signs]]
        cosines = self.unit @ F.normalize(query, dim=0)
        best = [i for i in cosines.argsort(descending=True)[: count + len(signs)].tolist() if i not in signs]
        return [(self.names[i], float(cosines[i])) for i in best[:count]]

    def print_neighbors(self, words: tuple[str, ...]) -> None:
        """The neighbours of each word, or of each sum such as king - man + woman."""
        queries = regex.findall(r"\S+(?:\s+[+-]\s+\S+)*", " ".join(words))
        if not queries:
            raise UserError("neighbors needs a word, as in: neighbors king - man + woman")
        lines = []
        for query in queries:
            signs: Counter[int] = Counter()
            terms = ["+", *query.split()]
            for sign, word in zip(terms[::2], terms[1::2], strict=True):
                if (i := self.find(word)) is None:
                    raise UserError(f"'{word}' is not in the vocabulary. Try a commoner word, or lower --min-count.")
                signs[i] += 1 if sign == "+" else -1
            lines += [query, *(f"  {name:<20} {cosine:.3f}" for name, cosine in self.nearest(signs, 10))]
        common.say("\n".join(lines))

    def score(self, path: Path, cfg: Config) -> dict[str, Any] | None:
        """Score a file of analogies or of word similarities; None if it is neither. Unknown words are skipped."""
        if common.is_token_file(path) or path.stat().st_size > 2**24:
            return None
        text = "".join(common.read_text(path, str(path), cfg.encoding))
        lines = [regex.split(r"[\s,]+", line.strip()) for line in text.splitlines() if regex.match(r"\s*[^#:\s]", line)]
        pairs = [line for line in lines if len(line) >= 3 and regex.fullmatch(r"-?\d+(\.\d*)?", line[2])]
        if pairs and len(pairs) >= len(lines) - 1:  # One line may be a header.
            return self._score_similarities(pairs)
        return self._score_analogies(lines) if lines and all(len(line) == 4 for line in lines) else None

    def _score_analogies(self, lines: list[list[str]]) -> dict[str, Any]:
        """a is to b as c is to d. The answer is right if, of all other words, d is nearest to b - a + c."""
        known = [ids for line in lines if None not in (ids := [self.find(word) for word in line])]
        right = 0
        for ids in torch.tensor(known, dtype=torch.long).view(-1, 4).split(256):
            a, b, c, _ = self.unit[ids].unbind(1)
            cosines = ((b - a + c) @ self.unit.T).scatter_(1, ids[:, :3], -math.inf)
            right += int((cosines.argmax(1) == ids[:, 3]).sum())
        accuracy = right / len(known) if known else None
        return {"accuracy": accuracy, "scored": len(known), "skipped": len(lines) - len(known)}

    def _score_similarities(self, lines: list[list[str]]) -> dict[str, Any]:
        """Two words, and how alike people find them. Spearman's correlation compares their order with ours."""
        found = [(self.find(a), self.find(b), float(value)) for a, b, value, *_ in lines]
        both = np.array([(float(self.unit[a] @ self.unit[b]), value) for a, b, value in found if None not in (a, b)])
        ranks = [np.sort(x).searchsorted(x, "left") + np.sort(x).searchsorted(x, "right") for x in both.T]
        spearman = float(torch.tensor(np.array(ranks, float)).corrcoef()[0, 1]) if len(both) > 1 else None
        return {"spearman": spearman, "scored": len(both), "skipped": len(lines) - len(both)}

    def export(self, path: Path) -> None:
        """word2vec's format: the two sizes, and then a line for each word."""
        with common.atomic(path) as file:
            file.write(f"{len(self.raw)} {self.raw.shape[1]}\n".encode())
            for name, vector in zip(self.names, self.raw.numpy(), strict=True):
                numbers = vector.tobytes() if path.suffix.lower() == ".bin" else " ".join(map(str, vector)).encode()
                file.write(name.encode() + b" " + numbers + b"\n")
        common.say(str(path))

    def plot(self, path: Path) -> None:
        """Common words on their first two principal components. A label that would cover another is left out."""
        from matplotlib import font_manager
        from matplotlib.figure import Figure

        ids = self.frequent(400)
        centred = self.unit[ids] - self.unit[ids].mean(0)
        points = F.pad(centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T, (0, 1))[:, :2]
        installed = font_manager.get_font_names()
        fonts = ["DejaVu Sans", *(name for name in installed if regex.search("CJK|Hei|PingFang", name))]
        figure = Figure(figsize=(11, 8), layout="constrained")
        axes = figure.subplots()
        label_size, shown = (points.amax(0) - points.amin(0)) * torch.tensor([0.06, 0.022]), list[int]()
        for i, (x, y) in enumerate(points.tolist()):
            if not ((points[shown] - points[i]).abs() < label_size).all(1).any():
                shown.append(i)
                label = self.names[ids[i]].removeprefix("%20")
                axes.text(x, y, f" {label}", size=9, va="center", family=fonts, parse_math=False)
        axes.scatter(points[shown, 0], points[shown, 1], s=6)
        axes.set(title="Common words, on the first two principal components of their vectors", xticks=[], yticks=[])
        with warnings.catch_warnings(record=True) as caught, common.atomic(path) as file:
            figure.savefig(file, format="png", dpi=110)
        if any("Glyph" in str(warning.message) for warning in caught):
            common.notice(f"no installed font has all the characters in {path}. For Chinese, add Noto Sans CJK.")


def _evaluate_files(model: CBOWModel, tokenizer: Tokenizer, cfg: Config) -> dict[str, Any]:
    """Scores by name for analogy and similarity files, and the loss on the rest of --data."""
    vectors = Vectors(model, tokenizer)
    results = {name: vectors.score(path, cfg) for path, name in cfg.files.items()} if cfg.data else {}
    scored = {name: result for name, result in results.items() if result}
    if scored and len(scored) == len(results):
        return scored
    cfg.files = {path: name for path, name in cfg.files.items() if name not in scored} if cfg.data else {}
    dataset = CBOWDataset(common.load_eval_tokens(cfg, tokenizer), model.counts.cpu(), cfg, subsample=0)
    return evaluate_model(model, dataset, cfg) | scored


#####################################
# The command line
#####################################


def build_model(cfg: Config) -> tuple[CBOWModel, Tokenizer]:
    """A new model, or that of a run."""
    tokenizer: Tokenizer
    source, beside = common.weights_source(cfg), None
    if source:
        about, beside = common.run_settings(Path(source), cfg.SCRIPT), Path(source, "tokenizer")
        shape = ("emb_dim", "window_size", "weigh_by_distance", "loss", "wrap_documents", "vocab_size", "tokenizer")
        cfg.adopt(source, **{name: about[name] for name in shape})
        if cfg.command == "eval":  # The loss depends on how many negatives there are, and which.
            cfg.adopt(source, **{name: about[name] for name in ("negatives", "seed") if name not in cfg.given})
    if cfg.tokenizer != "words":
        asked, cfg.given = cfg.vocab_size, cfg.given - ({"vocab_size"} if cfg.tokenizer != "gpt2" else set())
        tokenizer = common.load_tokenizer(cfg, beside, cfg.wrap_documents)
        if asked not in (0, cfg.vocab_size):
            common.notice(f"--vocab-size {asked} has no effect: the tokenizer has {cfg.vocab_size} tokens.")
    elif beside:
        tokenizer = WordTokenizer(json.loads((beside / "words.json").read_bytes()))
    else:
        tokenizer = WordTokenizer.from_corpus(cfg)
    cfg.vocab_size = len(tokenizer.pieces)
    if cfg.accumulation_steps and not cfg.global_batch_size:  # DDP: every rank makes that many passes
        size = cfg.batch_size * cfg.accumulation_steps * dist.get_world_size()
        common.fix_global_batch(cfg, size, "batch_size", "accumulation_steps")
    if cfg.command == "train":
        common.check_memory(cfg, 2 * cfg.vocab_size * cfg.emb_dim, cfg.emb_dim / 8, dist.get_world_size())

    torch.manual_seed(cfg.seed)
    model = CBOWModel(cfg)
    if source:
        common.load_weights(model, common.run_weights(Path(source)), source)
    return model, tokenizer


def main() -> None:
    with common.plain_errors():
        ddp_setup()  # First of all: once ranks are connected, one that fails leaves no other waiting.
        cfg = Config.parse(__doc__)
        if cfg.compile:
            common.notice("--compile has no effect: a step is a few lookups, in batches that vary in size.")
        cfg.compile = False
        cfg.device = cfg.device or ("cuda" if torch.cuda.is_available() else "cpu")  # MPS only when asked for
        # DDP: RANK numbers all processes, and LOCAL_RANK those on this machine. The latter picks the GPU.
        device = common.pick_device(cfg, int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("LOCAL_WORLD_SIZE", "1")))
        model, tokenizer = build_model(cfg)
        model.to(device)
        if cfg.command == "train":
            train(model, tokenizer, cfg, device)
        elif cfg.command == "eval":
            common.say(json.dumps(_evaluate_files(model, tokenizer, cfg)))
        elif cfg.command == "neighbors":
            Vectors(model, tokenizer).print_neighbors(cfg.words)
        elif dist.get_rank() == 0:  # DDP: the copies are alike, so one rank exports
            Vectors(model, tokenizer).export(common.export_target(cfg.to, cfg))
        dist.barrier()  # DDP: wait for rank 0 to finish writing
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
