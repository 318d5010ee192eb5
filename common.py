"""What two or more of the training scripts need, and none of them is there to teach.

    files, folders, URLs -> documents -> tokenizer -> token store -> global batch -> micro-batches

You need not read this file to follow a script. Its sections, for looking things up:

    Messages and errors         plain_errors, say, notice
    Settings                    flags, config files and presets
    Hardware                    pick_device, autocast, seed_step
    Files and downloads         atomic, load_tensors
    Documents                   text and JSON as people save them
    Tokenizers                  GPT-2's, bytes, and any tokenizer.json
    The token store             Megatron's .bin and .idx, and the formats of other trainers
    Batch order and schedules   global_batch and deal, which keep the result the same on any ranks
    The loss, and the next token
    The run folder              checkpoints, the log, the plot and the profile

Nothing here calls a collective: every line that makes training distributed is in the scripts.
"""

import argparse
import atexit
import codecs
import ctypes
import difflib
import errno
import gc
import gzip
import hashlib
import importlib
import io
import itertools
import json
import math
import os
import platform
import re
import shutil
import signal
import struct
import sys
import tempfile
import time
import typing
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import Field, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import IO, Any, ClassVar, Literal, NoReturn, Protocol, Self
from urllib.parse import urlsplit

import numpy as np
import safetensors.torch
import tiktoken
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn
from tqdm import tqdm

FORMAT_VERSION = 1  # of run folders and checkpoints
IGNORE = -100  # a target that counts for nothing; also cross_entropy's default ignore_index
END_OF_TEXT = "<|endoftext|>"

_STARTED, _PARENT = time.time(), os.getppid()
_MAX_RECORD = 2**26  # characters in one JSON record, or in a stretch of text with no word break
_MAX_NESTING = 200
_MAX_CONFIG = 2**18  # bytes


#####################################
# Messages and errors
#####################################


class UserError(Exception):
    """A problem that the user can put right. The message gives its cause and the remedy."""


def _from_launcher(*names: str, default: int = 0) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def _is_rank_0() -> bool:
    return _from_launcher("RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK") == 0


def _printable(text: str) -> str:
    """Replace control characters, with which a model's output could rewrite the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def say(text: str) -> None:
    """Print on rank 0, in a single write so that a launcher's prefix can't land inside the line."""
    if _is_rank_0():
        tqdm.write(_printable(text) + "\n", end="")
        sys.stdout.flush()


def notice(text: str, kind: str = "notice") -> None:
    """Tell the user something on standard error, which leaves standard output to results."""
    if _is_rank_0():
        tqdm.write(f"{kind}: {_printable(text)}\n", sys.stderr, end="")


def _require(module: str, package: str = "") -> Any:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"this needs {module}. Install it: pip install {package or module}") from None


def _launch_note(topic: str) -> tuple[Path | None, str]:
    """A scratch file common to the ranks started together on this machine, and what one has left in it."""
    launch = os.environ.get("HOROVOD_GLOO_RENDEZVOUS_PORT") or os.environ.get("PMIX_NAMESPACE")
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        launch = str(Path(error_file).parent.parent)
    if not launch:
        return None, ""
    path = Path(tempfile.gettempdir(), f"distributed-from-scratch-{digest(launch, topic)}")
    recent = path.exists() and path.stat().st_mtime > _STARTED - 30  # ports get used again
    return path, path.read_text("utf-8") if recent else ""


def _explain(error: BaseException | None) -> str | None:
    """The plain words for an exception, or None if it is a bug and deserves its traceback."""
    while error is not None:
        text = str(error)
        if isinstance(error, UserError):
            return text
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
            return "out of memory. Lower --batch-size, or the model's size."
        if re.search("closed by peer|reset by peer|gloo/transport|Horovod has been shut down", text):
            return "lost contact with another rank. Run the same command again to resume."
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"no room to write {error.filename or 'a file'} ({error.strerror}). Free some, and run again."
        if isinstance(error, OSError) and error.filename:
            return f"cannot use {error.filename}: {error.strerror}. Check the path and its permissions."
        error = error.__context__
    return None


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn a user's mistake into one `error:` line, however many ranks meet it, and exit status 2."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a console may not know Chinese
    # Hide torch's own objects from the garbage collector, which would spend a second on them, starting and leaving.
    gc.freeze()
    atexit.register(gc.freeze)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `sample | head`
        os._exit(141)
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        _report_once(f"error: {' '.join(_printable(message).split())}\n")
    finally:
        gc.unfreeze()


def _report_once(line: str) -> NoReturn:
    """The first rank on this machine to fail prints the line, and leaves a note so that the others don't."""
    sys.stdout.flush()
    note, _ = _launch_note("error")
    if note is None:
        tqdm.write(line, sys.stderr, end="")
        sys.exit(2)
    reported = False
    with suppress(OSError), FileLock(f"{note}.lock"):  # On a full disk, better twice than never.
        if not _launch_note("error")[1]:
            tqdm.write(line, sys.stderr, end="")
        reported = True
        note.write_text("reported")
    if not reported:
        tqdm.write(line, sys.stderr, end="")
    os._exit(2)  # An orderly shutdown would wait for ranks that are waiting for this one.


#####################################
# Settings
#####################################


def setting(default: Any, help: str, *, zero: bool = False, below: float = math.inf, fixed: bool = False) -> Any:
    """A flag. Numbers must be above 0 (unless `zero`) and `below`; a default of 0 means "work it out".

    A `fixed` setting decides what is trained, so a resumed run refuses to change it.
    """
    return field(default=default, metadata={"help": help, "zero": zero, "below": below, "fixed": fixed})


@dataclass
class _DataSettings:
    """data"""

    data: tuple[str, ...] = setting((), "text, JSON Lines, folders, URLs or token files (else Middlemarch)")
    encoding: str = setting("", "of text files that aren't UTF-8, e.g. gb18030 or cp1252")
    text_key: str = setting("text", "the key that holds a JSON record's text")
    tokenizer: str = setting("", "gpt2, bytes, a tokenizer.json or its folder, or a Hub name")
    vocab_size: int = setting(0, "with gpt2: keep its first N-1 tokens, plus end-of-text")
    split: str = setting("90,10", "train and validation shares; validation is the tail", fixed=True)
    cache_dir: str = setting("", "for downloads and token stores (else ~/.cache/distributed-from-scratch)")
    offline: bool = setting(False, "open no connection")


@dataclass
class _TrainingSettings:
    """training"""

    global_batch_size: int = setting(32, "samples per optimizer step, over all ranks", fixed=True)
    batch_size: int = setting(32, "most samples per rank per forward pass")
    max_steps: int = setting(0, "length of the schedule, in optimizer steps")
    epochs: int = setting(0, "length of the schedule, in passes over the data")
    lr: float = setting(5e-4, "peak learning rate")
    min_lr: float | None = setting(None, "final learning rate (else a tenth of --lr)", zero=True)
    warmup_steps: int = setting(0, "steps over which the rate rises to its peak", zero=True)
    lr_schedule: Literal["cosine", "linear", "trapezoid", "constant"] = setting(
        "cosine", "after the warm-up; trapezoid holds the peak for half the steps"
    )
    weight_decay: float = setting(0.1, "for matrices; norms and biases get none", zero=True)
    adam_beta1: float = setting(0.9, "AdamW's decay of the mean gradient", zero=True, below=1)
    adam_beta2: float = setting(0.95, "AdamW's decay of the squared gradient", zero=True, below=1)
    adam_epsilon: float = setting(1e-8, "AdamW's guard against dividing by zero")
    grad_clip: float = setting(1.0, "largest gradient norm; 0 turns clipping off", zero=True)
    seed: int = setting(123, "for weights, batch order, dropout and sampling", zero=True, below=2**63, fixed=True)


@dataclass
class _RunSettings:
    """the run"""

    preset: str = setting("", "a named set of defaults")
    config: str = setting("", "a JSON or YAML file of settings: flags beat it, and it beats the preset")
    out_dir: str = setting("", "the run's folder; the same command resumes it")
    init_from: str = setting("", "take the weights from here")
    overwrite: bool = setting(False, "replace the run in --out-dir")
    stop_after: int = setting(0, "save and leave after this many more steps")
    log_interval: int = setting(50, "steps between lines of progress")
    eval_interval: int = setting(100, "steps between evaluations")
    eval_tokens: int = setting(0, "most tokens per evaluation (else 16,384, or 2^20 on CUDA); 16 times at the end")
    save_interval: int = setting(200, "steps between checkpoints")
    save_total_limit: int = setting(3, "checkpoints to keep")
    use_wandb: bool = setting(False, "log to Weights & Biases too")
    wandb_project: str = setting("distributed-from-scratch", "its project")


@dataclass
class _HardwareSettings:
    """hardware"""

    device: str = setting("", "cpu, cuda or mps (else the fastest present)")
    dtype: Literal["", "float32", "bfloat16", "float16"] = setting("", "of the arithmetic; weights stay float32")
    compile: bool | None = setting(None, "use torch.compile, where the script can (else only on CUDA)")
    threads: int = setting(0, "per rank (else the cores are shared out among this machine's ranks)")


@dataclass
class SamplingSettings:
    """sampling"""

    prompt: str = setting("Every effort moves you", "the text to continue")
    max_new_tokens: int = setting(60, "length of a sample")
    temperature: float = setting(0.8, "0 always takes the likeliest token", zero=True)
    top_k: int = setting(40, "draw from this many of the likeliest tokens; 0 for all", zero=True)


# Two ways to say one thing. Whichever is given later (preset, then file, then flags) wins.
_RIVALS = {"epochs": "max_steps", "accumulation_steps": "global_batch_size", "warmup_ratio": "warmup_steps"}
_NOT_STORED = {"config", "overwrite", "stop_after", "to", "profile", "resume_from_checkpoint"}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


@dataclass
class Settings(_HardwareSettings, _RunSettings, _TrainingSettings, _DataSettings):
    """The flags of every script. Each script adds its own in a subclass, with the tables below."""

    SCRIPT: ClassVar[str]
    COMMANDS: ClassVar[tuple[str, ...]]
    PRESETS: ClassVar[dict[str, dict[str, Any]]]  # the first is the default on CUDA, "laptop" elsewhere
    ALIASES: ClassVar[dict[str, str]] = {}  # another tool's name -> ours
    NO_EFFECT: ClassVar[tuple[str, ...]] = ()  # another tool's settings that we accept and don't need
    TAKES_WORDS: ClassVar[str] = ""  # the command, if any, that is followed by words of its own

    command: str = "train"
    words: tuple[str, ...] = ()  # what follows the command
    given: frozenset[str] = frozenset()  # the settings that the user named
    stored: dict[str, Any] = field(default_factory=dict)  # those of the run that is being resumed

    @classmethod
    def parse(cls, doc: str | None = None, argv: Sequence[str] | None = None) -> Self:
        """Settings from the command line, over those of --config, over those of the preset."""
        argv = [
            re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), arg)
            for arg in (sys.argv[1:] if argv is None else argv)
        ]
        namespace, unknown = cls._parser(doc).parse_known_intermixed_args(argv)
        if unknown:
            raise UserError(f"unknown flag {unknown[0]}.{cls._suggest(unknown[0].split('=')[0])}")
        flags = vars(namespace)
        words, wants_help = flags.pop("words", []), flags.pop("help")
        command = words.pop(0) if words and words[0] in cls.COMMANDS else "train"
        if words and command != cls.TAKES_WORDS and Path(words[0]).suffix.lower() in (".json", ".yaml", ".yml", ".py"):
            flags["config"] = words.pop(0)
        if words and command != cls.TAKES_WORDS:
            raise UserError(f"unexpected '{words[0]}'. The commands are {', '.join(cls.COMMANDS)}; see --help.")

        file = read_config(Path(flags["config"])) if "config" in flags else {}
        file = {str(key).replace("-", "_"): value for key, value in file.items() if value is not None}
        layers = [cls._check(file), cls._check(flags)]
        given = {name: value for layer in layers for name, value in layer.items()}
        cfg = cls(command=command, words=tuple(words), given=frozenset(given))
        cfg.out_dir = given.get("out_dir") or f"runs/{cls.SCRIPT}"
        if command == "train" and not cfg._replaces_run(given) and checkpoints(Path(cfg.out_dir)):
            cfg.stored = run_settings(Path(cfg.out_dir), cls.SCRIPT)
        cfg.preset = given.get("preset") or cfg.stored.get("preset") or cls.default_preset(given)
        if cfg.preset not in cls.PRESETS:
            raise UserError(f"there is no --preset {cfg.preset}. Choose from {', '.join(cls.PRESETS)}.")
        preset = cls.PRESETS.get(f"{cfg.preset}-{given.get('tokenizer')}", cls.PRESETS[cfg.preset])  # speedrun-bytes
        for layer in (preset, *layers):
            vars(cfg).update({rival: 0 for name, rival in _RIVALS.items() if layer.get(name)} | layer)
        if wants_help:
            say(cls._parser(doc, shown=cfg).format_help())
            sys.exit(0)
        cfg.overwrite = cfg._replaces_run(given)
        cfg.split = ",".join(f"{share:g}" for share in cfg.shares)
        if cfg.min_lr is not None and cfg.min_lr > cfg.lr:
            raise UserError(f"--min-lr {cfg.min_lr} is above --lr {cfg.lr}. Lower it.")
        return cfg

    @staticmethod
    def _replaces_run(given: dict[str, Any]) -> bool:
        """After a restart by torchrun, the run in the folder is this one: --overwrite has had its turn."""
        return bool(given.get("overwrite")) and not _from_launcher("TORCHELASTIC_RESTART_COUNT")

    @classmethod
    def default_preset(cls, given: dict[str, Any]) -> str:
        if given.get("init_from") and "finetune" in cls.PRESETS:
            return "finetune"
        cuda = torch.cuda.is_available() and given.get("device") not in ("cpu", "mps") and not given.get("no_cuda")
        return next(iter(cls.PRESETS)) if cuda else "laptop"

    @classmethod
    def _flags(cls) -> dict[str, Field[Any]]:
        return {f.name: f for f in fields(cls) if f.metadata}

    @classmethod
    def _suggest(cls, name: str) -> str:
        close = difflib.get_close_matches(name.strip("-").replace("-", "_"), [*cls._flags(), *cls.ALIASES], 1)
        return f" Did you mean {_flag(close[0]) if name[:1] == '-' else close[0]}?" if close else " See --help."

    @classmethod
    def _parser(cls, doc: str | None, shown: "Settings | None" = None) -> _Parser:
        parser = _Parser(
            f"{cls.SCRIPT}.py",
            usage=f"%(prog)s [{'|'.join(cls.COMMANDS)}] [flags]",
            description=doc,
            epilog=f"Presets: {', '.join(cls.PRESETS)}. Defaults in [brackets] are those of --preset.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            add_help=False,
        )
        parser.add_argument("words", nargs="*", default=[], help=argparse.SUPPRESS)
        parser.add_argument("-h", "--help", action="store_true", default=False, help=argparse.SUPPRESS)
        for name in cls.NO_EFFECT:
            parser.add_argument(_flag(name), nargs="?", const=True, help=argparse.SUPPRESS)
        groups: dict[str | None, Any] = {}
        for name, f in cls._flags().items():
            title = next(base.__doc__ for base in cls.__mro__ if name in vars(base))  # a class is a group
            groups[title] = groups.get(title) or parser.add_argument_group(title)
            options: dict[str, Any] = {"metavar": "N" if f.type is int else "X"}
            if f.type in (bool, bool | None):
                options = {"nargs": "?", "const": True, "metavar": "0|1"}
                parser.add_argument(_flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
            elif typing.get_origin(f.type) is tuple:
                options["nargs"] = "+"
            elif typing.get_origin(f.type) is Literal:
                options["metavar"] = "|".join(filter(None, typing.get_args(f.type)))
            default = shown.to_dict().get(name) if shown else None
            text = f.metadata["help"] + (f" [{default}]" if default not in (None, "", []) else "")
            names = [name] + [alias for alias, ours in cls.ALIASES.items() if ours == name]
            groups[title].add_argument(*map(_flag, names), dest=name, help=text.replace("%", "%%"), **options)
        return parser

    @classmethod
    def _check(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Flags or the keys of a file, under our names and converted to their types."""
        if idle := [key for key in raw if key in cls.NO_EFFECT]:
            notice(f"these settings have no effect here: {', '.join(idle)}.")
        flags, checked = cls._flags(), {}
        for key, value in raw.items():
            if (name := cls.ALIASES.get(key, key)) in flags:
                checked[name] = _convert(flags[name], value)
            elif key not in (*idle, "script", "format_version"):
                raise UserError(f"unknown setting '{key}' in the config file.{cls._suggest(key)}")
        return checked

    def to_dict(self) -> dict[str, Any]:
        """Plain values that --config accepts."""
        values: dict[str, Any] = {"script": self.SCRIPT, "format_version": FORMAT_VERSION}
        for name, f in self._flags().items():
            value = getattr(self, name)
            if name not in _NOT_STORED:
                unset = f.type in (int, float) and value == 0 and not f.metadata["zero"]
                values[name] = None if unset else list(value) if isinstance(value, tuple) else value
        return values

    def adopt(self, source: str, **values: Any) -> None:
        """Take settings that saved weights dictate. The user may repeat them, but not contradict them."""
        for name, value in values.items():
            if name in self.given and getattr(self, name) != value:
                raise UserError(f"{source} has {_flag(name)} {value}, not {getattr(self, name)}. Drop that flag.")
            setattr(self, name, value)

    @property
    def shares(self) -> list[float]:
        with suppress(ValueError):
            shares = [float(part) for part in re.split("[,/]", self.split)]
            if len(shares) in (2, 3) and shares[0] > 0 and all(0 <= share < math.inf for share in shares):
                return shares
        raise UserError(f"--split {self.split} is not a list of shares. Write e.g. 90,10.")

    @cached_property
    def files(self) -> dict[Path, str]:
        """Those of --data, each with the name to call it by."""
        self.data = self.data or tuple(self.stored.get("data") or [_default_corpus(self)])  # A run keeps its first.
        return find_files(self, self.data)

    @property
    def _starting_weights(self) -> list[str]:
        """The weights that a run starts from, which --overwrite must not delete."""
        names = ("init_from", "init_embeddings", "model_name_or_path", "resume_from_checkpoint")
        return [path for name in names if (path := getattr(self, name, "")) and Path(path).exists()]

    @property
    def cache(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return Path(self.cache_dir).expanduser() if self.cache_dir else home / "distributed-from-scratch"


def _convert(f: Field[Any], value: Any) -> Any:
    """A flag's text or a config file's value as the field's type, if it is in range."""
    items = value if isinstance(value, list) else [value]
    many = typing.get_origin(f.type) is tuple
    if any(isinstance(item, list | dict) for item in items) or (items is value and not many and f.name != "split"):
        raise UserError(f"{_flag(f.name)} can't be a nested value. Give a plain one.")
    text = ",".join(map(str, items))
    if many:
        return tuple(map(str, items))
    if f.type is str:
        return text
    if typing.get_origin(f.type) is Literal:
        wanted = "one of " + ", ".join(filter(None, typing.get_args(f.type)))
        if text in typing.get_args(f.type):
            return text
    elif f.type in (bool, bool | None):
        wanted = "true, false, 1 or 0"
        if text.lower() in ("true", "false", "1", "0"):
            return text.lower() in ("true", "1")
    else:
        zero, below = f.metadata["zero"], f.metadata["below"]
        wanted = f"a {'whole ' * (f.type is int)}number {'of 0 or more' if zero else 'above 0'}"
        wanted += f" and below {below}" * (below < math.inf)
        with suppress(ValueError):
            number = int(text) if text.isdecimal() else float(text)
            if (0 < number < below or (zero and number == 0)) and (f.type is not int or number == int(number)):
                return int(number) if f.type is int else float(number)
    raise UserError(f"{_flag(f.name)} must be {wanted}, not {text[:40]}.")


def read_config(path: Path) -> dict[str, Any]:
    """A JSON or YAML file of settings."""
    if path.suffix.lower() == ".py":
        raise UserError(f"{path} is a program, and settings are never run. Write them as JSON or YAML.")
    if path.stat().st_size > _MAX_CONFIG:
        raise UserError(f"{path} is over {_MAX_CONFIG // 1024} KiB, too large for settings. Check the path.")
    text = "".join(read_text(path, str(path)))
    yaml = _require("yaml", "pyyaml") if path.suffix.lower() in (".yaml", ".yml") else None
    syntax_errors = (ValueError, yaml.YAMLError) if yaml else (ValueError,)
    try:
        if max(itertools.accumulate((c in "[{") - (c in "]}") for c in text), default=0) > _MAX_NESTING:
            raise RecursionError
        settings = yaml.safe_load(text) if yaml else json.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested over {_MAX_NESTING} deep. Settings are a flat list.") from None
    except syntax_errors as error:
        raise UserError(f"{path} is not valid {'YAML' if yaml else 'JSON'}: {error}. Correct it.") from None
    if not isinstance(settings, dict):
        raise UserError(f'{path} holds no settings. Write names and values, as in {{"lr": 0.001}}.')
    return settings


def check_divides(cfg: Settings, part: str, whole: str) -> None:
    divisor, number = getattr(cfg, part), getattr(cfg, whole)
    if number % divisor:
        raise UserError(f"{_flag(part)} {divisor} doesn't divide {_flag(whole)} {number}. Change one of them.")


def fix_global_batch(cfg: Settings, size: int, *flags: str) -> None:
    """Turn per-rank `flags` into a global batch once: a run resumed on other ranks keeps its own."""
    unchanged = cfg.stored and all(cfg.stored.get(name) == getattr(cfg, name) for name in flags)
    cfg.global_batch_size = cfg.stored["global_batch_size"] if unchanged else size


#####################################
# Hardware
#####################################


def pick_device(cfg: Settings, local_rank: int, local_size: int, spare_memory: bool = False) -> torch.device:
    """This rank's device. Also settles the threads, the dtype and whether to compile."""
    mps = torch.backends.mps.is_available() and local_size == 1
    kind = cfg.device.replace("gpu", "cuda") or ("cuda" if torch.cuda.is_available() else "mps" if mps else "cpu")
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", kind):
        raise UserError(f"there is no --device {kind}. Choose cpu, cuda or mps.")
    device = torch.device(kind)
    if kind == "mps" and not mps:
        raise UserError("--device mps needs an Apple GPU and a single process. Use --device cpu.")
    if cuda := device.type == "cuda":
        first, gpus = device.index or 0, torch.cuda.device_count()
        if first + local_size > gpus:
            raise UserError(
                f"{local_size} rank(s) on this machine need a GPU each, and it has {max(gpus - first, 0)}. "
                "Start fewer ranks, or use --device cpu."
            )
        device = torch.device("cuda", first + local_rank)
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
        cfg.dtype = cfg.dtype or ("bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16")
    cfg.device, cfg.dtype = kind, cfg.dtype or "float32"
    cfg.compile = cuda if cfg.compile is None else cfg.compile
    cfg.eval_tokens = cfg.eval_tokens or (2**20 if cuda else 2**14)

    # torchrun sets OMP_NUM_THREADS to 1 and horovodrun leaves every rank all the cores. Neither shares.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = max(cores // local_size, 1)
    by_torchrun = local_size > 1 and "LOCAL_RANK" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    torch.set_num_threads(cfg.threads or (share if by_torchrun else min(share, torch.get_num_threads())))

    if kind == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if spare_memory:  # Hand every large block back to the system as it is freed, or the gaps between them pile up.
            mallopt(-3, 2**20)  # M_MMAP_THRESHOLD
        else:  # Keep them all, or each step would fault them in again.
            mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            mallopt(-4, 0)  # M_MMAP_MAX
    return device


def autocast(cfg: Settings, device: torch.device) -> torch.autocast:
    """Weights stay in float32: in bfloat16, a 5e-4 step on a weight near 1 rounds to nothing."""
    half = torch.float16 if cfg.dtype == "float16" else torch.bfloat16
    return torch.autocast(device.type, half, enabled=cfg.dtype in ("float16", "bfloat16"))


def can_compile(cfg: Settings, device: torch.device) -> bool:
    """Whether torch.compile is wanted and works here: it needs a C++ compiler, or Triton on a GPU."""
    if cfg.compile:
        try:
            torch.compile(lambda x: x.sin() + 1)(torch.ones(4, device=device))
        except Exception as error:
            notice(f"training without torch.compile, which fails here: {str(error).strip().splitlines()[0]}")
            cfg.compile = False
        torch._dynamo.config.suppress_errors = True  # A graph that fails later runs as it is, with a warning.
    return bool(cfg.compile)


def check_memory(cfg: Settings, parameters: float, activations: float, ranks: int) -> None:
    """Refuse what can't fit: the system would kill it without a word.

    `parameters` are one rank's, and `activations` is tokens x layers x width for one sample.
    """
    if cfg.device.startswith("cuda"):
        present = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    elif hasattr(os, "sysconf"):
        sharing = _from_launcher("LOCAL_WORLD_SIZE", "HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", default=1)
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // sharing
    else:
        return
    model = 16 * parameters  # bytes: the weight, its gradient, and AdamW's two averages
    samples = min(cfg.batch_size, math.ceil(cfg.global_batch_size / ranks))
    needed = model + samples * activations * (56 if cfg.dtype == "float32" else 28)
    if needed > present:
        advice = "the model's size (--emb-dim, --n-layers)" if model > present else "--batch-size"
        raise UserError(
            f"each rank needs over {needed / 1e9:,.1f} GB of memory, and has {present / 1e9:.1f}. Lower {advice}."
        )


def attempt_name(store: Any, rank: int, ranks: int) -> str:
    """A name that this start's ranks share, to keep their keys in torchrun's store apart from older ones.

    After a restart the store still has the addresses of the dead ranks, and the new ones would hang on them.
    torchrun's count of restarts won't do as a name: it differs between machines.
    """
    if rank:
        name = store.get(f"answer/{store.add('questions', 1)}").decode()
        store.add(name, 1)
        return name
    name = os.urandom(8).hex()
    while store.add(name, 0) < ranks - 1:
        for question in range(store.add("questions", 0)):
            store.set(f"answer/{question + 1}", name)
        time.sleep(0.01)
    return name


def seed_step(seed: int, step: int, rank: int) -> None:
    """Give each step and rank its own dropout masks. With that, a checkpoint needs no random state."""
    mixed = int(digest(seed, step, rank)[:15], 16)
    torch.default_generator.manual_seed(mixed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(mixed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(mixed)


#####################################
# Files and downloads
#####################################


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def scratch_file() -> str:
    return str(Path(tempfile.gettempdir(), f"distributed-from-scratch-{os.urandom(8).hex()}"))


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def save_tensors(path: Path, value: Any) -> None:
    with atomic(path) as file:
        torch.save(value, file)


def save_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic(path) as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))


def load_tensors(path: Path, only: str = "") -> dict[str, Any]:
    """A torch.save file of tensors and plain values, or a .safetensors file (of which `only` reads one tensor)."""
    try:
        if path.suffix != ".safetensors":
            return {**torch.load(path, "cpu", weights_only=True)}
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys() if only in ("", name)}  # noqa: SIM118
    except Exception as error:  # Damage shows as many kinds of exception.
        if _explain(error) and not isinstance(error, OSError):
            raise
        raise UserError(
            f"{path} is {'damaged, or is not a dict of tensors' if path.exists() else 'missing'}. Code is never "
            "unpickled: save weights with torch.save(model.state_dict(), path)."
        ) from None


def cache_lock(path: Path) -> FileLock:
    """The first process to want a cached file makes it; the others wait, and then find it there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def _download(url: str, cfg: Settings, sha256: str = "") -> Path:
    name = re.sub(r"[^\w.-]", "_", urlsplit(url).path.rsplit("/", 1)[-1])[-80:]
    path = cfg.cache / "downloads" / f"{sha256[:24] or digest(url)}-{name}"
    if path.exists():
        return path
    if cfg.offline:
        raise UserError(f"{url} is not in the cache. Run once without --offline.")
    with cache_lock(path):
        note, failure = _launch_note(url)  # If another rank has just failed, don't wait out the same time-out.
        if not path.exists() and not failure and (failure := _fetch(url, path, sha256)) and note:
            note.write_text(failure, "utf-8")
    if not path.exists():
        raise UserError(f"cannot download {url}: {failure}. Check the address and the network, or use a local file.")
    return path


def _fetch(url: str, path: Path, sha256: str) -> str:
    """Returns what went wrong, if anything did."""
    import requests
    import urllib3

    try:
        with requests.get(url, stream=True, timeout=(4, 8)) as response, atomic(path) as file:
            if not response.ok:
                raise UserError(f"the server answered {response.status_code} {response.reason}")
            checksum, began = hashlib.sha256(), time.monotonic()
            while block := response.raw.read1(2**16, decode_content=True):
                if not file.tell() and re.match(_NOT_TEXT["a web page"], block):
                    raise UserError("the server sent an HTML page, not text")
                file.write(block)
                checksum.update(block)
                if time.monotonic() - began > 8 + file.tell() / 1000:
                    raise UserError("it has all but stalled")
            if not file.tell() or sha256 not in ("", checksum.hexdigest()):
                raise UserError("it is empty or has the wrong SHA-256 hash")
    except UserError as error:
        return str(error)
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        return "it timed out"
    except (requests.RequestException, urllib3.exceptions.HTTPError):
        return "the connection failed or was cut short"
    return ""


def locate(name: str, cfg: Settings, patterns: Sequence[str]) -> Path:
    """A local file or folder, or else the files of a Hugging Face Hub repository that match `patterns`."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    is_file_name = path.suffix in (".json", ".pth", ".pt", ".bin", ".safetensors")
    if in_local_folder or is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"{name} does not exist. Check the path.")
    hub = _require("huggingface_hub")
    if not _is_rank_0():
        _require("huggingface_hub.utils").disable_progress_bars()
    cache = cfg.cache / "hub" if cfg.cache_dir else None
    try:
        return Path(
            hub.snapshot_download(name, allow_patterns=list(patterns), cache_dir=cache, local_files_only=cfg.offline)
        )
    except Exception as error:
        cause = "it is not in the cache, and --offline is on" if cfg.offline else type(error).__name__
        raise UserError(f"{name} is not a path, and can't be had from the Hub ({cause}). Check the name.") from None


#####################################
# Documents
#####################################

_DEFAULT_CORPUS = "https://www.gutenberg.org/cache/epub/145/pg145.txt"  # Middlemarch
_BUILT_IN_CORPUS = "pydoc_data.topics"
_CHUNK = 2**17  # characters read, and tokenised, at a time
_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".rst", ".json", ".jsonl", ".ndjson")
_NOT_TEXT = {
    "a PDF": rb"%PDF-",
    "a Word document or a zip archive": rb"PK\x03\x04|\xd0\xcf\x11\xe0|\{\\rtf",
    "a Parquet file": rb"PAR1[\x00-\x1f]",
    "an archive": rb"(?s)\xfd7zXZ|BZh[1-9]1AY|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]",
    "a web page": rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body)\b",
    "a Git LFS pointer": rb"version https://git-lfs",
}
_BOMS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_GUTENBERG = re.compile(r"^\*{3} ?(START|END) OF TH(?:E|IS) PROJECT GUTENBERG.*\n*", re.M | re.I)
# Where text can be cut without changing its tokens: at the end of a word, or of a document.
_CUT = re.compile(r"(?<=[^\W_])[ \n,.，。]|(?<=[^\s>])<\|endoftext\|>")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _sniff_encoding(head: bytes, name: str, encoding: str) -> str:
    for kind, magic in _NOT_TEXT.items():
        if re.match(magic, head):
            raise UserError(f"{name} is {kind}, not text. Save its text as .txt or .jsonl.")
    if bom := next((bom for bom in _BOMS if head.startswith(bom)), None):
        return _BOMS[bom]
    if b"\0" in head and not encoding:
        guess = "utf-16-le" if head.index(0) % 2 else "utf-16-be"
        raise UserError(
            f"{name} has a zero byte at offset {head.index(0)}: it is binary, or UTF-16 without a BOM. "
            f"If it is text, name its encoding, e.g. --encoding {guess}."
        )
    with suppress(UnicodeError):  # In a mixed folder, --encoding must not garble the files that are UTF-8.
        if b"\0" not in head and not codecs.getincrementaldecoder("utf-8")().decode(head).isascii():
            return "utf-8"
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"there is no --encoding {encoding}. Try gb18030, cp1252 or utf-16-le.") from None
    return encoding or "utf-8"


def read_text(path: Path, name: str, encoding: str = "", bar: Any = None) -> Iterator[str]:
    """A file's text in chunks, mostly of whole lines: unzipped, decoded, without BOMs and carriage returns."""
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            encoding = _sniff_encoding(file.read(2**16), name, encoding)
            file.seek(0)
            reader, done = io.TextIOWrapper(file, encoding), 0
            while chunk := reader.read(_CHUNK) + reader.readline(_CHUNK):
                if "\0" in chunk:
                    raise UserError(f"{name} has zero bytes before offset {file.tell()}. Check that it is text.")
                if bar is not None:
                    bar.update(raw.tell() - done)
                    done = raw.tell()
                yield chunk.replace("\ufeff", "")
        except UnicodeDecodeError as error:
            offset = file.tell() - len(error.object) + error.start
            raise UserError(
                f"{name} is not {encoding.upper()} (byte {error.object[error.start]:#x} at offset {offset}). "
                "Name its encoding, e.g. --encoding gb18030 or --encoding cp1252."
            ) from None
        except UnicodeError:
            raise UserError(f"{name} has no BOM. Name its byte order, e.g. --encoding utf-16-le.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise UserError(f"{name} is cut short or damaged near offset {raw.tell()}. Fetch it again.") from None


def _without_gutenberg(chunks: Iterator[str], skipped: Counter[str]) -> Iterator[str]:
    """If the text opens with Project Gutenberg's header, keep what lies between its START and END lines."""
    first = next(chunks, "")
    marker = _GUTENBERG.search(first, 0, 20_000)
    if not marker:
        yield from itertools.chain([first], chunks)
        return
    inside = marker[1].upper() == "END"
    for chunk in itertools.chain([first], chunks):
        for i, part in enumerate(_GUTENBERG.split(chunk)):  # text, START or END, text, ...
            if i % 2:
                inside = part.upper() == "START"
                yield END_OF_TEXT
            elif inside:
                yield part
            else:
                skipped["characters of Project Gutenberg's header and licence"] += len(part)


def _json_records(chunks: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """(line number, record) for JSON Lines or one JSON array, with one record in memory at a time."""
    decoder, blank = json.JSONDecoder(), re.compile(r"\s*")
    text, at, line, ended = "", 0, 1, False
    expected = "start"  # then "record"; inside an array, "item", "comma" and at last "nothing"
    while True:
        start = blank.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        mark = text[at : at + 1]
        try:
            if (expected, mark) in (("start", "["), ("comma", ","), ("comma", "]"), ("item", "]")):
                expected, at = "nothing" if mark == "]" else "item", at + 1
                continue
            if not mark and ended and expected not in ("item", "comma"):
                return
            if expected in ("comma", "nothing"):
                raise json.JSONDecodeError("Expecting a comma or the end", text, at)
            record, end = decoder.raw_decode(text, at)
            if end - at > _MAX_RECORD:
                raise json.JSONDecodeError("Too long", text, end)
        except RecursionError:
            raise UserError(f"{name}, line {line}: nested over {_MAX_NESTING} deep. Flatten the record.") from None
        except ValueError as error:
            # Strings hold no line breaks, so an error before the last one won't be cured by reading on.
            if ended or text.find("\n", getattr(error, "pos", at)) >= 0 or len(text) - at > _MAX_RECORD:
                if getattr(error, "msg", "") == "Too long" or (not ended and len(text) - at > _MAX_RECORD):
                    raise UserError(
                        f"{name}, line {line}: a record of over {_MAX_RECORD:,} characters. Split it."
                    ) from None
                cause = getattr(error, "msg", error)
                raise UserError(f"{name}, line {line}: broken JSON ({cause}). Correct or remove the record.") from None
            more = list(itertools.islice(chunks, 1 + min(len(text) - at, _MAX_RECORD // 4) // _CHUNK))
            text, at, ended = text[at:] + "".join(more), 0, not more
            continue
        yield line, record
        line, at = line + text.count("\n", at, end), end
        expected = "comma" if expected == "item" else "record"


def _record_text(record: Any, key: str) -> str:
    """Raises ValueError with the remedy."""
    level = [record]
    for _ in range(_MAX_NESTING + 1):
        if not (level := [value for value in level if isinstance(value, dict | list)]):
            break
        level = [child for value in level for child in (value.values() if isinstance(value, dict) else value)]
    else:
        raise ValueError(f"nested over {_MAX_NESTING} deep. Flatten the record.")
    text = record.get(key, ... if record else None) if isinstance(record, dict) else record
    if not isinstance(text, str | None):
        keys = ", ".join(list(record)[:20]) if isinstance(record, dict) else "none"
        raise ValueError(f"no string under '{key}' (keys found: {keys}). Pick another with --text-key.")
    text = (text or "").replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("half of a \\u surrogate pair. Correct or remove the record.") from None
    return text


def _documents(files: dict[Path, str], cfg: Settings, skipped: Counter[str], bar: Any) -> Iterator[str]:
    """All the text, in pieces, with END_OF_TEXT after each text file and each JSON record."""
    for path, name in files.items():
        chunks = read_text(path, name, cfg.encoding, bar)
        first = next(chunks, "")
        chunks = itertools.chain([first], chunks)
        looks_like_records = re.match(rf'\s*\{{\s*"{re.escape(cfg.text_key)}"\s*:', first)
        if _suffix(path) not in (".json", ".jsonl", ".ndjson") and not looks_like_records:
            yield from _without_gutenberg(chunks, skipped)
            yield END_OF_TEXT
            continue
        for line, record in _json_records(chunks, name):
            try:
                text = _record_text(record, cfg.text_key)
            except ValueError as error:
                raise UserError(f"{name}, line {line}: {error}") from None
            if not text or text.isspace():
                skipped["empty records"] += 1
                continue
            yield from (text[i : i + _CHUNK] for i in range(0, len(text), _CHUNK))
            yield END_OF_TEXT


def read_blocks(files: dict[Path, str], cfg: Settings, skipped: Counter[str]) -> Iterator[str]:
    """The documents as one stream, in blocks that can be tokenised apart. Blank documents are dropped."""
    end = re.escape(END_OF_TEXT)
    repeated, leading = re.compile(rf"{end}(?:\s*+{end})++"), re.compile(rf"\A(?:\s*+{end})++")
    total = sum(path.stat().st_size for path in files)
    held: list[str] = []
    size, is_first = 0, True
    every = 1 if sys.stderr.isatty() else 15  # seconds: a log file keeps every update
    with tqdm(total=total, desc="reading", unit="B", unit_scale=True, delay=every, mininterval=every) as bar:
        for piece in itertools.chain(_documents(files, cfg, skipped, bar), [None]):
            cut = _CUT.search(held[-1][-1:] + piece, 1) if piece and size >= _CHUNK else None
            if cut or piece is None:
                head, piece = (piece[: cut.start() - 1], piece[cut.start() - 1 :]) if cut and piece else ("", "")
                block = repeated.sub(END_OF_TEXT, "".join(held) + head)
                yield leading.sub("", block) if is_first else block
                held, size, is_first = [], 0, False
            if piece:
                held.append(piece)
                size += len(piece)
            if size > _MAX_RECORD:
                raise UserError(f"--data has {_MAX_RECORD:,} characters with no word break. Check that it is text.")


def _default_corpus(cfg: Settings) -> str:
    try:
        _download(_DEFAULT_CORPUS, cfg)
    except UserError:
        notice("Middlemarch can't be downloaded, so the text is Python's own documentation. See --data.")
        return _BUILT_IN_CORPUS
    return _DEFAULT_CORPUS


def find_files(cfg: Settings, sources: Sequence[str]) -> dict[Path, str]:
    """The files behind paths, folders, URLs and prefixes, in order, each with the name to call it by."""
    files = {}
    for source in sources:
        path = Path(source).expanduser()
        if re.match("https?://", source):
            files[_download(source, cfg)] = source
        elif source == _BUILT_IN_CORPUS:
            text = "\n".join(importlib.import_module(source).topics.values())
            path = cfg.cache / "downloads" / f"{digest(text)}-python.txt"
            with cache_lock(path):
                if not path.exists():
                    with atomic(path) as file:
                        file.write(text.encode())
            files[path] = source
        elif path.is_dir():
            files |= {file: str(file) for file in _folder_files(path, cfg)}
        else:  # a file, or the prefix of token files
            stem = re.sub(r"(\.idx|_idx\.npz)$", "", str(path))
            choices = [Path(f"{stem}.bin"), Path(f"{stem}_ids.npy")]
            if not (found := [file for file in [path] * (stem == str(path)) + choices if file.is_file()]):
                raise UserError(f"{source} is not a file, a folder or the prefix of token files. Check the path.")
            files[found[0]] = str(found[0])
    if not files:
        raise UserError(f"there are no text or token files in {', '.join(sources)}. Check the path.")
    return files


def _folder_files(folder: Path, cfg: Settings) -> list[Path]:
    kept, skipped = [], []
    ours = (Path(cfg.out_dir).resolve(), cfg.cache.resolve())  # a run must not read its own output
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith((".", "__MACOSX")) or path.resolve() in (*ours, *folder.resolve().parents):
            skipped.append(path.name)
        elif path.is_dir():
            kept += _folder_files(path, cfg) if any(path.iterdir()) else []
        elif _suffix(path) in _TEXT_SUFFIXES or is_token_file(path):
            kept.append(path)
        elif not path.name.endswith((".idx", "_idx.npz")):
            skipped.append(path.name)
    if skipped:
        names = ", ".join(skipped[:10]) + ", ..." * (len(skipped) > 10)
        notice(f"skipped {len(skipped)} in {folder}, as hidden or not .txt, .md, .json or .jsonl: {names}")
    return kept


def text_fingerprint(files: dict[Path, str], cfg: Settings) -> str:
    """Of the content and how it is read. Raise the leading 1 when the reader's output changes."""
    return digest(1, [(file_digest(path), _suffix(path)) for path in files], cfg.encoding, cfg.text_key)


#####################################
# Tokenizers
#####################################

_GPT2_MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
# GPT-2's split into words. The bound keeps a million spaces from overflowing the regex engine's stack.
_GPT2_WORDS = r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s{1,65536}(?!\S)|\s"
# GPT-2's files spell each byte as a visible character. This is also the order of its first 256 tokens.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {b: b for b in _VISIBLE} | {256 + i: b for i, b in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


class Encoder(Protocol):
    """What the token store needs of a tokenizer."""

    fingerprint: str
    vocab_size: int
    eot: int

    def encode(self, text: str) -> np.ndarray: ...
    def save(self, folder: Path) -> None: ...


class Tokenizer:
    """Every tokenizer is held as a Hugging Face tokenizer.json, so that it can be saved and exported.

    Those built like GPT-2's run on tiktoken, which is faster and always installed.
    """

    def __init__(self, spec: dict[str, Any], config: dict[str, Any], wrap: bool = False) -> None:
        self._spec, vocab = spec, spec["model"]["vocab"]
        self._ids = dict(vocab) if isinstance(vocab, dict) else {token: i for i, (token, _) in enumerate(vocab)}
        self._added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self._ids |= self._added
        named = {key: v["content"] if isinstance(v, dict) else v for key, v in config.items() if key.endswith("_token")}
        ends = [named.get("eos_token") or END_OF_TEXT, END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]"]
        end = next((token for token in ends if token in self._ids), END_OF_TEXT)
        if end not in self._ids:
            self._ids[end] = self._added[end] = max(self._ids.values()) + 1
            spec["added_tokens"].append(_special_token(end, self._ids[end]))
        begin = next((token for token in (named.get("bos_token"), "<s>", "[CLS]") if token in self._ids), end)
        self._config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": begin, "eos_token": end}
        self.eot: int = self._ids[end]
        self.vocab_size: int = max(self._ids.values()) + 1
        self._begin = [self._ids[begin]] if wrap and begin != end else []  # put before each document
        self._json = json.dumps(spec).encode()
        self.fingerprint = digest(hashlib.sha256(self._json).hexdigest(), self.eot, self._begin)

    @classmethod
    def from_file(cls, path: Path, wrap: bool = False) -> "Tokenizer":
        path = path / "tokenizer.json" if path.is_dir() else path
        config = path.with_name("tokenizer_config.json")
        try:
            return cls(json.loads(path.read_bytes()), json.loads(config.read_bytes()) if config.exists() else {}, wrap)
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
            raise UserError(f"{path} is missing or is not a Hugging Face tokenizer. Check --tokenizer.") from None

    @classmethod
    def _byte_level(cls, alphabet: Iterable[int], merges: list[str]) -> "Tokenizer":
        tokens = [*map(chr, alphabet), *(merge.replace(" ", "") for merge in merges), END_OF_TEXT]
        step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
        added = [_special_token(END_OF_TEXT, len(tokens) - 1)]
        spec = {"version": "1.0", "added_tokens": added, "pre_tokenizer": step, "decoder": step, "model": model}
        return cls(spec, {})

    def save(self, folder: Path) -> None:
        with atomic(folder / "tokenizer.json") as file:
            file.write(self._json)
        write_json(folder / "tokenizer_config.json", self._config | {"clean_up_tokenization_spaces": False})

    @cached_property
    def _engine(self) -> Any:
        model, split = self._spec["model"], self._spec.get("pre_tokenizer") or {}
        merged = [m.replace(" ", "") if isinstance(m, str) else "".join(m) for m in model.get("merges", [])]
        if (
            (split.get("type"), split.get("add_prefix_space"), split.get("use_regex", True))
            == ("ByteLevel", False, True)
            and not self._spec.get("normalizer")
            and self._added == {END_OF_TEXT: 256 + len(merged)}
            and all(self._ids.get(token) == i for i, token in enumerate(merged, 256))
        ):
            ranks = {piece: i for i, piece in enumerate(self.pieces[: self.eot])}
            return tiktoken.Encoding("bpe", pat_str=_GPT2_WORDS, mergeable_ranks=ranks, special_tokens=self._added)
        library = _require("tokenizers")
        try:
            engine = library.Tokenizer.from_str(json.dumps(self._spec | {"truncation": None, "padding": None}))
            return engine.compile() if hasattr(engine, "compile") else engine  # a step that version 1 added
        except Exception as error:
            raise UserError(
                f"tokenizers {library.__version__} can't run this one ({error}). Check --tokenizer."
            ) from None

    @cached_property
    def pieces(self) -> list[bytes]:
        """The bytes that each id stands for. A character may be spread over several."""
        pieces, byte_level = [b""] * self.vocab_size, (self._spec.get("decoder") or {}).get("type") == "ByteLevel"
        for token, i in self._ids.items():
            if token in self._added:
                pieces[i] = token.encode()
            elif byte_level:
                pieces[i] = token.translate(_BYTE_OF).encode("latin-1", "replace")
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                pieces[i] = bytes.fromhex(token[3:5])
            else:  # Decoders drop a leading space, so see what the token adds when it follows itself.
                pieces[i] = self._engine.decode([i, i])[len(self._engine.decode([i])) :].encode()
        return pieces

    @cached_property
    def _byte_counts(self) -> Tensor:
        return torch.tensor([0 if i == self.eot else len(piece) for i, piece in enumerate(self.pieces)])

    def count_bytes(self, targets: Tensor) -> int:
        """The bytes of text behind the targets that count, for bits per byte."""
        return int(self._byte_counts[targets[targets != IGNORE].clamp(max=self.vocab_size - 1)].sum())

    def encode(self, text: str) -> np.ndarray:
        """Token ids. END_OF_TEXT in the text becomes this tokenizer's own end token."""
        if isinstance(self._engine, tiktoken.Encoding):
            return self._engine.encode_to_numpy(text, allowed_special="all")
        ids: list[int] = []
        for document in self._engine.encode_batch(text.split(END_OF_TEXT), add_special_tokens=False):
            own = document.ids
            ids += self._begin if own and own[:1] != self._begin else []
            ids += [*own, self.eot]
        return np.array(ids[:-1], np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[i] for i in ids if i < self.vocab_size).decode(errors="replace")


def _special_token(content: str, token_id: int) -> dict[str, Any]:
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": True, **options}


def load_tokenizer(cfg: Settings, beside: Path | None = None, wrap: bool = False) -> Tokenizer:
    """The --tokenizer. Without one: that of the resumed run, the one `beside` the weights, GPT-2's, or bytes."""
    named = cfg.tokenizer or cfg.stored.get("tokenizer", "")
    resumed = cfg.stored and named == cfg.stored["tokenizer"] and not Path(named).exists()
    if resumed and ("vocab_size" not in cfg.given or cfg.vocab_size == cfg.stored["vocab_size"]):
        tokenizer = Tokenizer.from_file(Path(cfg.out_dir, "tokenizer"), wrap)
    elif beside and "tokenizer" not in cfg.given and (beside / "tokenizer.json").exists():
        tokenizer, named = Tokenizer.from_file(beside, wrap), str(beside)
    elif named in ("", "gpt2"):
        url = f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co').rstrip('/')}/openai-community/gpt2"
        if "vocab_size" not in cfg.given and not beside and cfg.data and any(map(is_token_file, cfg.files)):
            cfg.vocab_size = 0  # Ready token files use the whole vocabulary, whatever the preset's.
        if cfg.vocab_size and not 257 <= cfg.vocab_size <= 50_304:
            raise UserError(f"--vocab-size {cfg.vocab_size} doesn't fit GPT-2's tokenizer. Choose 257 to 50257.")
        try:
            merges = _download(f"{url}/resolve/main/merges.txt", cfg, _GPT2_MERGES_SHA256).read_text("utf-8")
        except UserError:
            if named or beside or "vocab_size" in cfg.given:
                raise
            notice("GPT-2's tokenizer can't be downloaded, so the tokens are bytes.")
            cfg.tokenizer = "bytes"
            return load_tokenizer(cfg)
        cfg.vocab_size = min(cfg.vocab_size or 50_257, 50_257)  # A prefix of a BPE table is itself one.
        tokenizer, named = Tokenizer._byte_level(_BYTE_OF, merges.split("\n")[1 : cfg.vocab_size - 256]), "gpt2"
    elif named == "bytes":
        tokenizer = Tokenizer._byte_level(sorted(_BYTE_OF, key=lambda char: _BYTE_OF[char]), [])
    else:
        tokenizer = Tokenizer.from_file(locate(named, cfg, TOKENIZER_FILES), wrap)
    cfg.tokenizer = named
    cfg.adopt(f"the tokenizer {named}", vocab_size=tokenizer.vocab_size)
    return tokenizer


#####################################
# The token store
#####################################

_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_INDEX_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2", "<u4", "<u8"], start=1))
_LLM_C_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}


@dataclass
class Tokens:
    """Memory-mapped token files, read as one long row of ids."""

    parts: list[np.ndarray]
    sequence_ends: np.ndarray  # Megatron cuts a document into one or more sequences
    document_ends: np.ndarray
    name: str = "the data"
    fingerprint: str = ""
    vocab_size: int = 2**63 - 1

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def cut(self, start: int, stop: int) -> "Tokens":
        def inside(ends: np.ndarray) -> np.ndarray:
            return np.append(ends[(ends > start) & (ends < stop)], stop) - start

        parts = [p[max(start - at, 0) : max(stop - at, 0)] for p, at in zip(self.parts, self._starts, strict=False)]
        ends = inside(self.sequence_ends), inside(self.document_ends)
        return Tokens(parts, *ends, self.name, self.fingerprint, self.vocab_size)

    def split(self, shares: Sequence[float]) -> tuple["Tokens", "Tokens"]:
        """The training part, and the validation part that follows it."""
        train, val = (int(len(self) * (sum(shares[:n]) / sum(shares))) for n in (1, 2))
        return self.cut(0, train), self.cut(train, val)

    def windows(self, starts: Any, length: int) -> Tensor:
        """`length` ids from each start, and IGNORE for positions outside the row."""
        positions = np.asarray(starts)[..., None] + np.arange(length)
        ids = np.full(positions.shape, IGNORE)
        for i in np.flatnonzero((self._starts[1:] > positions.min()) & (self._starts[:-1] <= positions.max())):
            inside = (positions >= self._starts[i]) & (positions < self._starts[i + 1])
            ids[inside] = found = self.parts[i][positions[inside] - self._starts[i]]
            if found.size and not 0 <= found.min() <= found.max() < self.vocab_size:
                raise UserError(
                    f"{self.name} has token id {found.min() if found.min() < 0 else found.max()}, and the "
                    f"vocabulary has {self.vocab_size} tokens. Give the --tokenizer and --vocab-size that made it."
                )
        return torch.from_numpy(ids)

    def examples(self, starts: Any, length: int) -> tuple[Tensor, Tensor]:
        """Inputs, and targets one position on. Where there is no token, the target is IGNORE."""
        window = self.windows(starts, length + 1)
        return window[..., :-1].clamp(min=0), window[..., 1:].contiguous()


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def read_token_file(path: Path) -> Tokens:
    """Megatron's and PaddleNLP's .bin with .idx, PaddleNLP's _ids.npy, and llm.c's or nanoGPT's bare .bin."""
    index, size = path.with_suffix(".idx"), path.stat().st_size
    lengths = boundaries = None
    with path.open("rb") as file:
        head = file.read(1024)
        blocks = []
        for i in range(257):  # The fingerprint samples the file, so that a huge one opens at once.
            file.seek(max(size - 4096, 0) * i // 256)
            blocks.append(file.read(4096))
    try:
        if path.suffix.lower() == ".npy":
            ids = np.load(path, mmap_mode="r", allow_pickle=False)
            if (index := Path(str(path).removesuffix("_ids.npy") + "_idx.npz")).exists():
                with np.load(index, allow_pickle=False) as arrays:
                    lengths, boundaries = arrays["lens"], arrays["docs"]
            if ids.ndim != 1 or ids.dtype.kind not in "iu":
                raise ValueError("it is not a flat array of integers")
        elif index.exists():
            dtype, lengths, boundaries = _read_index(index)
            ids = np.memmap(path, dtype, "r")
        elif head[:8] in _LLM_C_DTYPES:
            ids = np.memmap(path, _LLM_C_DTYPES[head[:8]], "r", offset=1024)
            lengths = np.frombuffer(head, "<i4", 1, 8)
        elif any(re.match(magic, head) for magic in _NOT_TEXT.values()):
            raise ValueError("it is another kind of file")
        else:
            ids = np.memmap(path, "<u2", "r")
            if len(ids) > 64 and not ids[1:4096:2].any():
                raise ValueError("its ids have 32 bits, and its .idx is missing")
        ends = np.cumsum([len(ids)] if lengths is None else lengths, dtype=np.int64)
        if ends[-1] != len(ids):
            raise ValueError(f"it ends at offset {size:,} after {len(ids):,} tokens, and should have {ends[-1]:,}")
        if boundaries is None:
            document_ends = ends[-1:]
        else:  # Usually each document is one sequence.
            document_ends = ends if len(boundaries) == len(ends) + 1 else np.append(0, ends)[boundaries[1:]]
    except (ValueError, EOFError, KeyError, IndexError, struct.error, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is cut short or doesn't fit its index ({error}). Copy or prepare it again.") from None
    fingerprint = digest(size, hashlib.sha256(b"".join(blocks)).hexdigest(), len(ends))
    return Tokens([np.asarray(ids)], ends, document_ends, str(path), fingerprint)


def _read_index(path: Path) -> tuple[str, np.ndarray, np.ndarray]:
    raw = np.memmap(path, np.uint8, "r").data
    if raw[:6] == b"TNTIDX":
        raise UserError(f'{path} is in the obsolete "lazy" format (TNTIDX). Prepare the data again, as "mmap".')
    magic, version, code, sequences, documents = _INDEX_HEADER.unpack_from(raw)
    at = _INDEX_HEADER.size
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_DTYPES:
        raise ValueError(f"{path.name} is not a Megatron index")
    if len(raw) < at + 12 * sequences + 8 * documents:
        raise ValueError(f"{path.name} ends early, at offset {len(raw)}")
    lengths = np.frombuffer(raw, "<i4", sequences, at)
    offsets = np.frombuffer(raw, "<i8", sequences, at + 4 * sequences)
    gaps = np.diff(offsets)
    gaps //= np.dtype(_INDEX_DTYPES[code]).itemsize  # in place: there may be millions
    if (gaps != lengths[:-1]).any():
        raise ValueError(f"the offsets in {path.name} don't follow from its lengths")
    return _INDEX_DTYPES[code], lengths, np.frombuffer(raw, "<i8", documents, at + 12 * sequences)


def write_token_file(prefix: Path, files: dict[Path, str], cfg: Settings, tokenizer: Encoder) -> dict[str, Any]:
    """Tokenise text into Megatron's PREFIX.bin and PREFIX.idx. Returns the ids' hash and what was skipped."""
    code = 8 if tokenizer.vocab_size < 65_500 else 4
    dtype, lead = np.dtype(_INDEX_DTYPES[code]), len(tokenizer.encode("a"))

    def encode(i: int, block: str) -> np.ndarray:
        # Some tokenizers mark the start of a text, so later blocks are encoded as if a word came before.
        return (tokenizer.encode("a" + block)[lead:] if i else tokenizer.encode(block)).astype(dtype)

    skipped: Counter[str] = Counter()
    blocks, threads = enumerate(read_blocks(files, cfg, skipped)), torch.get_num_threads()
    checksum, found, total = hashlib.sha256(), [], 0
    with atomic(Path(f"{prefix}.bin")) as file, ThreadPoolExecutor(threads) as pool:
        jobs = (pool.submit(encode, i, block) for i, block in blocks)
        running = list(itertools.islice(jobs, 2 * threads))  # only these blocks are in memory
        while running:
            ids = running.pop(0).result()
            running += itertools.islice(jobs, 1)
            file.write(ids.data)
            checksum.update(ids.data)
            found.append(np.flatnonzero(ids == tokenizer.eot) + total + 1)
            total += len(ids)
        if not total:
            raise UserError(f"there is no text in {', '.join(list(files.values())[:3])}. Add some, or check --data.")
        Path(f"{prefix}.idx").unlink(missing_ok=True)  # An old index must never meet the new tokens.
    document_ends = np.concatenate(found)
    found.clear()
    long_cuts = np.setdiff1d(np.arange(2**30, total, 2**30), document_ends) if total > 2**30 else document_ends[:0]
    ends = np.insert(document_ends, np.searchsorted(document_ends, long_cuts), long_cuts)  # lengths have 32 bits
    with atomic(Path(f"{prefix}.idx")) as file:
        file.write(_INDEX_HEADER.pack(b"MMIDIDX\0\0", 1, code, len(ends), len(document_ends) + 1))
        file.write(np.diff(ends, prepend=0).astype("<i4").data)
        file.write((np.append(0, ends[:-1]) * dtype.itemsize).data)
        file.write(np.append(0, np.searchsorted(ends, document_ends) + 1).data)
    return {"sha256": checksum.hexdigest(), "skipped": skipped}


def _token_store(files: dict[Path, str], cfg: Settings, tokenizer: Encoder) -> Tokens:
    prefix = cfg.cache / "tokens" / digest(text_fingerprint(files, cfg), tokenizer.fingerprint)
    receipt = prefix.with_suffix(".json")  # written last: a store without one is unfinished
    with cache_lock(prefix):
        try:
            tokens, facts = read_token_file(prefix.with_suffix(".bin")), json.loads(receipt.read_bytes())
            prefix.with_suffix(".idx").stat()
        except (FileNotFoundError, UserError, ValueError):
            receipt.unlink(missing_ok=True)
            write_json(receipt, facts := write_token_file(prefix, files, cfg, tokenizer))
            tokens = read_token_file(prefix.with_suffix(".bin"))
    for what, count in facts["skipped"].items():
        notice(f"skipped {count:,} {what}.")
    tokens.fingerprint = facts["sha256"]
    return tokens


def join_tokens(stores: Sequence[Tokens]) -> Tokens:
    starts = np.cumsum([0, *map(len, stores[:-1])])
    return Tokens(
        [part for store in stores for part in store.parts],
        np.concatenate([store.sequence_ends + at for store, at in zip(stores, starts, strict=True)]),
        np.concatenate([store.document_ends + at for store, at in zip(stores, starts, strict=True)]),
        stores[0].name,
        digest([store.fingerprint for store in stores]),
        stores[0].vocab_size,
    )


def load_tokens(cfg: Settings, tokenizer: Encoder, files: dict[Path, str] | None = None) -> Tokens:
    """All of --data, or of `files`: text through the cache, and token files as they are."""
    files, stores = files or cfg.files, list[Tokens]()
    for ready, group in itertools.groupby(files, is_token_file):
        paths = list(group)
        stores += map(read_token_file, paths) if ready else [_token_store({p: files[p] for p in paths}, cfg, tokenizer)]
    for store in stores:
        store.vocab_size = tokenizer.vocab_size
        store.windows(0, 4096)  # The wrong tokenizer should show now, not in the middle of training.
    tokens = join_tokens(stores)
    tokens.name = next(iter(files.values())) + f" (and {len(files) - 1} more)" * (len(files) > 1)
    return tokens


def load_split(cfg: Settings, tokenizer: Encoder, window: int) -> tuple[Tokens, Tokens]:
    """The training and validation parts of --data. Training needs one `window` of tokens at least."""
    train, val = load_tokens(cfg, tokenizer).split(cfg.shares)
    if len(train) < window:
        raise UserError(
            f"{train.name} has {len(train)} tokens to train on, and one training window needs {window}. "
            f"Add text{', or lower --seq-len' * hasattr(cfg, 'seq_len')}."
        )
    if cfg.shares[1] and len(val) < 2:
        raise UserError(f"{val.name} leaves nothing to validate on. Add text, or change --split (100,0 for none).")
    return train, val


def load_eval_tokens(cfg: Settings, tokenizer: Encoder) -> Tokens:
    if not cfg.data:
        raise UserError("eval scores a text, and none was named. Give --data.")
    if len(tokens := load_tokens(cfg, tokenizer)) < 2:
        raise UserError(f"{tokens.name} has no second token to predict. Add text.")
    return tokens


def describe_data(cfg: Settings, train: Tokens, val: Tokens) -> str:
    kind = "vocabulary" if Path(cfg.tokenizer).is_absolute() or cfg.tokenizer == "none" else cfg.tokenizer
    return f"{train.name}: {len(train):,} + {len(val):,} held-out tokens ({kind}: {cfg.vocab_size:,})"


#####################################
# Batch order and schedules
#####################################

PAD = -(2**32)  # the index of a sample that only fills up a batch: it lies before any data


def scramble(values: np.ndarray, *key: Any) -> np.ndarray:
    """64 random-looking bits for each value, which depend on it and `key` alone (SplitMix64's mixer)."""
    x = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(int(digest(*key)[:16], 16))
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(places: np.ndarray, count: int, seed: int, epoch: int) -> np.ndarray:
    """The entries at `places` of that epoch's permutation of range(count), without building the rest.

    Each round shifts the rows of a square by a random amount and transposes it. That permutes the square;
    an entry that lands beyond `count` goes round again.
    """
    side = math.isqrt(count - 1) + 1
    result, todo = places.astype(np.int64), np.ones(len(places), bool)
    while todo.any():
        row, column = np.divmod(result[todo], side)
        for turn in range(4):
            shift = (scramble(row, seed, epoch, turn) % np.uint64(side)).astype(np.int64)
            row, column = (column + shift) % side, row
        result[todo] = row * side + column
        todo = result >= count
    return result


def global_batch(step: int, count: int, size: int, seed: int) -> np.ndarray:
    """The samples to train on after `step` steps. No rank appears here: that is the first promise.

    An epoch visits each of `count` samples once, and its last batch is filled up with PAD.
    """
    epoch, batch = divmod(step, math.ceil(count / size))
    places = batch * size + np.arange(real_samples(step, count, size))
    return np.append(shuffled(places, count, seed, epoch), np.full(size - len(places), PAD))


def real_samples(step: int, count: int, size: int) -> int:
    """How many of that global batch's samples are not PAD."""
    return min(size, count - step % math.ceil(count / size) * size)


def deal(samples: np.ndarray, ranks: int, batch_size: int) -> np.ndarray:
    """Samples as (ranks, passes, at most batch_size), with PAD so that all ranks make the same passes."""
    passes = max(math.ceil(len(samples) / (ranks * batch_size)), 1)
    size = max(math.ceil(len(samples) / (ranks * passes)), 1)
    padded = np.append(samples, np.full(ranks * passes * size - len(samples), PAD))
    return padded.reshape(passes, ranks, size).swapaxes(0, 1)


def held_out(count: int, limit: float = math.inf) -> np.ndarray:
    """All of range(count), or `limit` evenly spaced samples of it: the same ones every time."""
    kept = int(min(count, max(limit, 1)))
    return np.arange(kept) * count // max(kept, 1)


def learning_rate(cfg: Settings, step: int, decay_steps: int = 0) -> float:
    """The rate for optimizer step 1, 2, ...: a linear warm-up, then decay to --min-lr (book D.1, D.2)."""
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    done = min((step - cfg.warmup_steps) / max((decay_steps or cfg.max_steps) - cfg.warmup_steps, 1), 1)
    cosine = (1 + math.cos(math.pi * done)) / 2
    height = {"cosine": cosine, "linear": 1 - done, "trapezoid": min(2 - 2 * done, 1), "constant": 1}[cfg.lr_schedule]
    floor = cfg.lr / 10 if cfg.min_lr is None else cfg.min_lr
    return floor + height * (cfg.lr - floor)


def adamw(cfg: Settings, parameters: Iterable[nn.Parameter]) -> torch.optim.AdamW:
    """Fused AdamW in two groups: matrices, which decay, and norms and biases, which don't."""
    parameters = list(parameters)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": cfg.weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, cfg.lr, (cfg.adam_beta1, cfg.adam_beta2), cfg.adam_epsilon, fused=True)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def optimizer_state(optimizers: Sequence[torch.optim.Optimizer], scaler: torch.GradScaler) -> dict[str, Any]:
    """The running averages, without settings such as weight decay: a resumed run may change those."""
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    averages = [{i: {name: t.cpu() for name, t in one.items()} for i, one in state.items()} for state in states]
    return {"averages": averages, "scaler": scaler.state_dict()}


def restore_optimizers(
    optimizers: Sequence[torch.optim.Optimizer], scaler: torch.GradScaler, saved: dict[str, Any]
) -> None:
    for optimizer, averages in zip(optimizers, saved["averages"], strict=True):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": averages})
    if saved["scaler"]:
        scaler.load_state_dict(saved["scaler"])


#####################################
# The loss, and the next token
#####################################


class _ChunkedLoss(torch.autograd.Function):
    """The gradient of cross-entropy is softmax minus one-hot, so it can be had while a chunk is at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, rows: int, train: bool) -> Tensor:
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        wide = torch.promote_types(dtype, torch.float32)
        counts, targets = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
        x, weight = x.to(dtype) * counts, weight.to(dtype)  # A row of zeros adds nothing to the weight's gradient.
        loss, grad_x = x.new_zeros((), dtype=wide), torch.empty_like(x)
        grad_weight = torch.zeros_like(weight, dtype=wide) if train else x.new_empty(0)
        # On a CPU, fresh memory costs as much as the arithmetic done in it, so all chunks share one buffer.
        in_place = dtype == wide and not torch.compiler.is_compiling()
        buffer = x.new_empty(min(rows, len(x)) if in_place else 0, len(weight))
        for start in range(0, len(x), rows):
            part = slice(start, start + rows)
            # The logits are in bits, not nats, as exp2 is twice as fast as exp. Each chunk is (rows, vocabulary).
            if in_place:
                logits = buffer[: len(x[part])].addmm_(x[part], weight.T, beta=0, alpha=1 / math.log(2))
            else:
                logits = (x[part] @ weight.T).to(wide) / math.log(2)
            logits -= logits.amax(1, keepdim=True)
            wanted = logits.gather(1, targets[part]) * math.log(2)
            total = logits.exp2_().sum(1, keepdim=True)
            loss += ((total.log() - wanted) * counts[part]).sum()
            if train and in_place:  # Dividing by `total` is cheaper on the narrow side of each product.
                logits.scatter_add_(1, targets[part], -total)
                grad_x[part] = logits @ weight / total
                grad_weight.addmm_(logits.T, x[part] / total)
            elif train:
                is_target = torch.arange(len(weight), device=x.device) == targets[part]
                grad_logits = (logits / total - is_target.to(wide)).to(dtype)
                grad_x[part] = grad_logits @ weight
                grad_weight += grad_logits.T @ x[part]
        ctx.save_for_backward(grad_x * counts, grad_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight = ctx.saved_tensors
        return grad_x.to(grad_weight.dtype) * grads[0], grad_weight * grads[0], None, None, None


def chunked_loss(x: Tensor, weight: Tensor, targets: Tensor, rows: int = 0) -> Tensor:
    """cross_entropy(x @ weight.T, targets, reduction="sum"), with only `rows` of the logits alive at a time."""
    # On a CPU, a chunk should fit the cache, and yet be worth reading the whole of `weight` for.
    rows = rows or (max(2**19 // len(weight), min(2 * weight.shape[1], 512), 128) if x.is_cpu else 4096)
    return _ChunkedLoss.apply(x.flatten(0, -2), weight, targets.flatten(), rows, torch.is_grad_enabled())


def token_picker(cfg: SamplingSettings, vocab_size: int | None = None) -> Callable[[Tensor], int]:
    """Picks the likeliest token at temperature 0, and else draws from the --top-k likeliest (book 5.3)."""
    generator = torch.Generator().manual_seed(getattr(cfg, "seed", 0))

    def pick(logits: Tensor) -> int:
        logits = logits[:vocab_size].float().cpu()  # Ids past the tokenizer's only pad the vocabulary.
        if cfg.temperature == 0:
            return int(logits.argmax())
        best, ids = logits.topk(min(cfg.top_k or len(logits), len(logits)))
        chances = ((best - best[0]).double() / cfg.temperature).softmax(0)
        return int(ids[torch.multinomial(chances, 1, generator=generator)])

    return pick


def print_sample(cfg: Any, tokenizer: Tokenizer, generate: Callable[..., Iterator[int]], model: nn.Module) -> None:
    """Continue --prompt with a script's `generate`. The sample command streams; training prints one line."""
    if not _is_rank_0():
        return
    prompt = tokenizer.encode(cfg.prompt).tolist() or [tokenizer.eot]
    new = generate(model, prompt, cfg.max_new_tokens, token_picker(cfg, tokenizer.vocab_size))
    pieces = (tokenizer.pieces[i] for i in itertools.takewhile(lambda i: i != tokenizer.eot, new))
    texts = itertools.chain([cfg.prompt], codecs.iterdecode(pieces, "utf-8", "replace"))  # waits for whole characters
    if cfg.command == "train":
        say("sample: " + " ".join("".join(texts).split()))
    else:
        for text in itertools.chain(texts, "\n"):
            print(_printable(text), end="", flush=True)


def scores(loss_sum: float, tokens: float, text_bytes: float) -> dict[str, Any]:
    """What `eval` prints, from sums over all ranks."""
    if not tokens:
        return {}
    loss = loss_sum / tokens
    bits_per_byte = loss_sum / math.log(2) / text_bytes if text_bytes else None
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bits_per_byte": bits_per_byte, "tokens": int(tokens)}


#####################################
# The run folder
#####################################

_OUR_FILES = re.compile(
    r"(config\.json|metrics\.jsonl|summary\.json|model\.pth|loss\.p(df|ng)|embeddings\.png|word2vec_embedding_.*\.pth"
    r"|checkpoints/step_\d+(\.pt|/(\.metadata|__\d+_\d+\.distcp))|tokenizer/(tokenizer(_config)?|words)\.json"
    r"|model/((generation_|tokenizer_)?config\.json|tokenizer\.json|model.*\.safetensors.*)|profile/rank\d+\.json)"
)
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312, "V100": 125}


def checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted(folder.glob("checkpoints/step_" + "[0-9]" * 8 + ".pt"), reverse=True)


def _is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and "script" in read_config(folder / "config.json")


def run_settings(folder: Path, script: str) -> dict[str, Any]:
    """The config.json of a run of `script`."""
    if not _is_run(folder):
        raise UserError(f"{folder} holds no run of {script}.py. Train first, or name another folder.")
    if (stored := read_config(folder / "config.json"))["script"] != script:
        raise UserError(f"{folder} holds a run of {stored['script']}.py. Name another folder.")
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer release. Upgrade to open it.")
    return stored


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    """None if the file is damaged. torch.load alone would not notice a flipped bit."""
    try:
        with zipfile.ZipFile(path) as archive:
            state = {} if archive.testzip() else load_tensors(path)
    except (UserError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, OSError):
        return None
    if state.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer release. Upgrade to open it.")
    return state if "format_version" in state else None


def newest_checkpoint(folder: Path, read: Callable[[Path], dict[str, Any] | None] = read_checkpoint) -> dict[str, Any]:
    """The newest whole checkpoint, or {} if the run has saved none."""
    for path in checkpoints(folder):
        if state := read(path):
            return state
        notice(f"{path} is damaged; trying the one before.", "warning")
    if checkpoints(folder):
        raise UserError(f"every checkpoint in {folder} is damaged. Restore one, or start again with --overwrite.")
    return {}


def run_weights(folder: Path) -> dict[str, Tensor]:
    """A run's latest weights, whether it has finished or not."""
    if (folder / "summary.json").exists() or not checkpoints(folder):
        return load_tensors(folder / "model.pth")
    return newest_checkpoint(folder)["model_state_dict"]


def weights_source(cfg: Settings) -> str:
    """Where the weights come from: --init-from, or for commands other than train, the run in --out-dir."""
    if cfg.init_from or cfg.command == "train":
        return cfg.init_from
    run_settings(Path(cfg.out_dir), cfg.SCRIPT)
    return cfg.out_dir


def export_target(name: str, cfg: Settings) -> Path:
    if not name:
        raise UserError("export needs a place to write. Give --to.")
    path = Path(name).expanduser()
    if _is_run(path):
        raise UserError(f"{path} is a run's folder. Export to another.")
    if not cfg.overwrite and (path.is_file() or (path.is_dir() and any(path.iterdir()))):
        raise UserError(f"{path} already exists. Choose another --to, or add --overwrite.")
    return path


def write_hugging_face_config(folder: Path, config: dict[str, Any], tokenizer: Tokenizer) -> None:
    """All that transformers wants beside the weights."""
    tokenizer.save(folder)
    ends = {"bos_token_id": tokenizer.eot, "eos_token_id": tokenizer.eot}
    padding = list(range(tokenizer.vocab_size, config["vocab_size"]))
    write_json(folder / "generation_config.json", ends | {"suppress_tokens": padding or None})
    write_json(folder / "config.json", ends | config)


def load_weights(model: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    """load_state_dict, with an error that names the tensor and both shapes."""
    ours = model.state_dict()
    for name in [*ours, *weights]:
        theirs, wanted = (tuple(t[name].shape) if name in t else "absent" for t in (weights, ours))
        if theirs != wanted:
            raise UserError(f"{name} is {theirs} in {source} and {wanted} in the model. Check the file and the flags.")
    model.load_state_dict(weights)


def check_ranks_agree(views: list[Any]) -> None:
    """Given every rank's Run.must_agree, refuse to train on different data or settings."""
    for rank, view in enumerate(views):
        if different := [_flag(name) for name in view if view[name] != views[0].get(name)]:
            raise UserError(
                f"rank {rank} and rank 0 see different {', '.join(different)}. "
                "Give every machine the same flags and the same files."
            )


class Run:
    """The bookkeeping around a script's training loop: the folder, the clock, the log and the plot.

    Every rank makes the same calls, and rank 0 alone writes.
    """

    def __init__(self, cfg: Settings, tokenizer: Encoder | None, data: str, steps_per_epoch: float) -> None:
        """`data` is a fingerprint. A schedule that was given in epochs becomes --max-steps here."""
        cfg.max_steps = cfg.max_steps or math.ceil(cfg.epochs * steps_per_epoch)
        self.cfg, self.folder, self.steps_per_epoch = cfg, Path(cfg.out_dir), steps_per_epoch
        self.step = self.tokens_seen = 0
        self.dry = False  # a dry run writes nothing
        self._tokenizer, self._seconds, self._signalled = tokenizer, 0.0, False
        self._rows: list[dict[str, Any]] = []  # of metrics.jsonl
        self._wandb: Any = None
        settings = cfg.to_dict()
        # What a resumed run must not change.
        self.identity: dict[str, Any] = {"tokenizer": tokenizer.fingerprint if tokenizer else "", "data": data}
        self.identity |= {name: settings[name] for name, f in cfg._flags().items() if f.metadata["fixed"]}
        # What all ranks must agree on: everything but where things are, and the hardware's details.
        local = r"\w+_dir|init_from|init_embeddings|model_name_or_path|threads|device|compile|offline|encoding"
        self.must_agree = {name: value for name, value in settings.items() if not re.fullmatch(local, name)}
        self.must_agree |= self.identity | {"stop_after": cfg.stop_after}

    @property
    def _writes(self) -> bool:
        return _is_rank_0() and not self.dry

    def open(self, find: Callable[[Path], dict[str, Any]] = newest_checkpoint) -> dict[str, Any]:
        """On rank 0: claim the folder, and return the checkpoint to resume from, or {}."""
        if not self._writes:
            return find(self.folder) if _is_rank_0() else {}
        self._claim_folder()
        if state := find(self.folder):
            self._compare(state)
        if state.get("step", 0) < self.cfg.max_steps:
            (self.folder / "summary.json").unlink(missing_ok=True)
        write_json(self.folder / "config.json", self.cfg.to_dict())
        if self._tokenizer:
            self._tokenizer.save(self.folder / "tokenizer")
        for partial in self.folder.glob("checkpoints/.step_*.partial"):
            partial.unlink()
        self._rewind_metrics(state.get("step", -1))
        if self.cfg.use_wandb:
            self._start_wandb(state.get("wandb_id") or os.urandom(6).hex())
        return state

    def _claim_folder(self) -> None:
        """Lock it, and make sure that nothing in it will be lost, short of --overwrite."""
        cfg, folder = self.cfg, self.folder
        folder.mkdir(parents=True, exist_ok=True)
        self._claim = FileLock(folder / ".lock")  # The system frees it if we are killed.
        try:
            self._claim.acquire(timeout=2)
        except Timeout:
            raise UserError(f"another run is using {folder}. Wait for it, or choose another --out-dir.") from None
        if cfg.use_wandb:
            _require("wandb")  # before anything is deleted
        ours = [p for p in folder.rglob("*") if _OUR_FILES.fullmatch(p.relative_to(folder).as_posix())]
        if ours and not _is_run(folder):
            raise UserError(f"{ours[0]} is not from one of our runs, and would be lost. Choose another --out-dir.")
        if cfg.overwrite:
            for source in cfg._starting_weights:
                if folder.resolve() in (start := Path(source).resolve(), *start.parents):
                    raise UserError(f"--overwrite would delete {source}, the run's start. Choose another --out-dir.")
            for path in sorted(ours, key=lambda path: path == folder / "config.json"):  # that one last
                path.unlink()
        elif not checkpoints(folder) and any(path.suffix in (".pth", ".safetensors") for path in ours):
            raise UserError(f"{folder} has a model and no checkpoint. Choose another --out-dir, or --overwrite.")

    def _compare(self, state: dict[str, Any]) -> None:
        """Refuse a change of substance, and report a harmless one."""
        for name, value in self.identity.items():
            if (before := state["identity"].get(name, value)) == value:
                continue
            what = {"tokenizer": "--tokenizer or --vocab-size"}.get(name, name if " " in name else _flag(name))
            change = "differs from that" if name in ("data", "tokenizer") else f"is {value}, not the {before}"
            raise UserError(
                f"{what} {change} of the run in {self.folder}. "
                "Change it back, choose another --out-dir, or start again with --overwrite."
            )
        for name, value in self.cfg.to_dict().items():
            if (before := state["settings"].get(name, value)) != value:
                say(f"changed: {_flag(name)} {before} -> {value}")

    def _rewind_metrics(self, step: int) -> None:
        """Drop the rows after `step`: those steps are about to be done again."""
        with suppress(FileNotFoundError, ValueError):  # A killed run may have left half a line.
            for line in (self.folder / "metrics.jsonl").read_bytes().splitlines():
                if (row := json.loads(line))["step"] <= step:
                    self._rows.append(row)
        with atomic(self.folder / "metrics.jsonl") as file:
            file.write("".join(json.dumps(row) + "\n" for row in self._rows).encode())

    def _start_wandb(self, name: str) -> None:
        wandb, cfg = _require("wandb"), self.cfg
        options = dict(id=name, resume="allow", mode="offline" if cfg.offline else None)
        try:
            self._wandb = wandb.init(project=cfg.wandb_project, config=cfg.to_dict(), dir=self.folder, **options)
        except wandb.Error as error:
            raise UserError(f"Weights & Biases: {error} Log in, or drop --use-wandb.") from None

    def start(
        self, state: dict[str, Any], device: torch.device, ranks: int, parameters: int, data: str, flops: float = 0
    ) -> None:
        """Take up the checkpoint's counts, and print the banner. `flops` is a token's cost in training."""
        cfg, self._device, self._facts = self.cfg, device, {"parameters": parameters, "world_size": ranks}
        if state:
            self.step, self.tokens_seen, self._seconds = state["step"], state["tokens_seen"], state["train_seconds"]
        self.last_step = min(cfg.max_steps, self.step + (cfg.stop_after or cfg.max_steps))
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        peak = next((peak for card, peak in _PEAK_TFLOPS.items() if card in name and cfg.dtype != "float32"), 0)
        self._mfu_per_rate = flops / (peak * 1e12 * ranks) if peak else 0
        say(
            f"{cfg.SCRIPT}: preset {cfg.preset}, {parameters:,} parameters\n"
            f"  device  {name}, {ranks} rank(s) x {torch.get_num_threads()} thread(s), {cfg.dtype}"
            f"{', compiled' if cfg.compile else ''}\n"
            f"  data    {data}\n"
            f"  batch   {cfg.global_batch_size:,} per step, at most {cfg.batch_size:,} per rank and pass\n"
            f"  steps   {cfg.max_steps:,} ({cfg.max_steps / self.steps_per_epoch:.2f} epochs), into {self.folder}"
            + (f"\nresuming from step {self.step}" if state else "")
        )
        if self._writes and self.step < self.last_step and shutil.disk_usage(self.folder).free < 8 * parameters / ranks:
            raise UserError(f"the disk of {self.folder} has no room for a checkpoint. Free some, or change --out-dir.")

    def steps(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Go through `batches`, counting steps and time. Meanwhile SIGTERM and Ctrl-C only set `wants_to_stop`."""
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda *_: setattr(self, "_signalled", True))
                stack.callback(signal.signal, number, before)
            hidden = not (_is_rank_0() and sys.stderr.isatty())
            bar = stack.enter_context(tqdm(total=self.cfg.max_steps, initial=self.step, disable=hidden, leave=False))
            profile = stack.enter_context(_profile(self.folder)) if getattr(self.cfg, "profile", False) else None
            self._resumed = time.perf_counter()
            self._began = self._logged = (self.tokens_seen, self._seconds)
            for batch in itertools.islice(batches, max(self.last_step - self.step, 0)):
                self.step += 1
                yield batch
                bar.update()
                if profile:
                    profile.step()

    @property
    def wants_to_stop(self) -> bool:
        """A signal has come, --stop-after is up, or torchrun is gone. Ranks must agree before acting on it."""
        orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _PARENT
        return self._signalled or orphaned or self.step >= self.last_step

    @property
    def is_over(self) -> bool:
        return self.step >= self.cfg.max_steps

    def due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.cfg.max_steps

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating, sampling and saving are not training time."""
        self._read_clock()
        with torch.profiler.record_function("paused"):
            yield
        self._resumed = time.perf_counter()

    def _read_clock(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        now = time.perf_counter()
        self._seconds, self._resumed = self._seconds + now - self._resumed, now

    def _rate_since(self, tokens: int, seconds: float) -> float:
        return (self.tokens_seen - tokens) / max(self._seconds - seconds, 1e-9)

    def _record(self, **values: Any) -> None:
        row = {"step": self.step, "tokens_seen": self.tokens_seen, "train_seconds": self._seconds, **values}
        self._rows.append(row)
        if self._writes:
            with (self.folder / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(row) + "\n")
        if self._wandb:
            self._wandb.log(row, step=self.step)

    def check_finite(self, finite: bool) -> None:
        if not finite:
            raise UserError(
                f"the loss or the weights are not finite at step {self.step}. Earlier checkpoints are kept: "
                "run again with a lower --lr."
            )

    def log_train(self, loss: float, lr: float) -> None:
        self.check_finite(math.isfinite(loss))
        self._read_clock()
        rate, self._logged = self._rate_since(*self._logged), (self.tokens_seen, self._seconds)
        self._record(train_loss=loss, lr=lr, tokens_per_sec=rate)
        line = f"step {self.step:>{len(str(self.cfg.max_steps))}} | train loss {loss:.4f} | lr {lr:.2e}"
        line += f" | {rate:,.0f} tokens/s (average {self._rate_since(*self._began):,.0f})"
        line += f" | peak {peak / 1e6:,.0f} MB" if (peak := _peak_memory(self._device)) else ""
        say(line + (f" | MFU {rate * self._mfu_per_rate:.1%}" if self._mfu_per_rate else ""))

    def log_eval(self, result: dict[str, Any]) -> None:
        if result:
            self.check_finite(math.isfinite(result["loss"]))
            self._record(val_loss=result["loss"], val_bpb=result["bits_per_byte"])
            say(f"step {self.step:>{len(str(self.cfg.max_steps))}} | val   {describe(result)}")

    def save(self, weights: dict[str, Tensor], optimizer: Any, **more: Any) -> None:
        """Write a checkpoint, and only then remove the oldest."""
        if self._writes:
            self.check_finite(all(tensor.isfinite().all() for tensor in weights.values()))
            state = {"model_state_dict": weights, "optimizer_state_dict": optimizer, **more}
            path = self.folder / "checkpoints" / f"step_{self.step:08d}.pt"
            counts = {"step": self.step, "tokens_seen": self.tokens_seen, "train_seconds": self._seconds}
            about = {"format_version": FORMAT_VERSION, "identity": self.identity, "settings": self.cfg.to_dict()}
            save_tensors(path, state | counts | about | {"wandb_id": self._wandb and self._wandb.id})
            for old in [p for p in checkpoints(self.folder) if p <= path][self.cfg.save_total_limit :]:
                old.unlink()

    def finish(self, result: dict[str, Any] | None, model: nn.Module | None = None, **more: Any) -> None:
        """Plot the losses. With the final evaluation's `result` the run is over; with None it has stopped early."""
        if self._writes:
            _plot_losses(self._rows, self.steps_per_epoch, self.folder)
        if result is None:
            say(f"stopped at step {self.step} and saved. Run the same command to go on.")
        else:
            rate = self._rate_since(*(self._began if self.tokens_seen > self._began[0] else (0, 0.0)))
            summary = {"step": self.step, "tokens_seen": self.tokens_seen, "train_seconds": self._seconds}
            summary |= {"tokens_per_sec": rate, **self._facts, **more, "peak_memory_bytes": _peak_memory(self._device)}
            names = {"val_loss": "loss", "val_bpb": "bits_per_byte", "val_tokens": "tokens"}
            if self._writes:
                if model is not None:
                    save_tensors(self.folder / "model.pth", dict(model.cpu().state_dict()))
                write_json(self.folder / "summary.json", summary | {k: result.get(v) for k, v in names.items()})
            say(f"done: {self.step:,} steps in {self._seconds:.1f} s of training, {rate:,.0f} effective tokens/s")
            say(f"final validation {describe(result)}" if result else "no validation")
        if self._wandb:
            self._wandb.finish()


def describe(result: dict[str, Any]) -> str:
    bits = f" | {result['bits_per_byte']:.4f} bits per byte" if result["bits_per_byte"] else ""
    return f"loss {result['loss']:.4f}{bits} | {result['tokens']:,} tokens"


def _peak_memory(device: torch.device) -> int:
    """Of this rank, in bytes; 0 where it is not known."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _plot_losses(rows: list[dict[str, Any]], steps_per_epoch: float, folder: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("train_loss", "training", ".-"), ("val_loss", "validation", "o--")):
        points = [(row["step"] / steps_per_epoch, row[key]) for row in rows if key in row]
        axes.plot([x for x, _ in points], [y for _, y in points], style, label=label, markersize=4)
    axes.set(xlabel="epochs", ylabel="loss (nats per token)", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    if rows and rows[-1]["step"]:
        per_epoch = rows[-1]["tokens_seen"] / rows[-1]["step"] * steps_per_epoch
        top = axes.secondary_xaxis("top", functions=(lambda x: x * per_epoch, lambda x: x / per_epoch))
        top.set_xlabel("tokens seen")
        top.xaxis.set_major_formatter(EngFormatter(sep=""))
    for kind in ("png", "pdf"):
        with atomic(folder / f"loss.{kind}") as file:
            figure.savefig(file, format=kind, dpi=120)


def _profile(folder: Path) -> torch.profiler.profile:
    """Trace steps 4 to 8 of this launch, and say where their time went."""

    def report(profiler: torch.profiler.profile) -> None:
        path = folder / "profile" / f"rank{_from_launcher('RANK')}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
        events = [event for event in json.loads(path.read_bytes())["traceEvents"] if event.get("ph") == "X"]
        steps = [e for e in events if e["name"].startswith("ProfilerStep") and e.get("cat") == "user_annotation"]
        start, stop = min(e["ts"] for e in steps), max(e["ts"] + e["dur"] for e in steps)
        ticks = np.linspace(start, stop, 100_000)

        def during(pattern: str, chosen: Callable[[Any], bool] = lambda event: True) -> np.ndarray:
            busy = np.zeros(len(ticks), bool)
            for event in filter(chosen, events):
                if re.match(pattern, event["name"]):
                    busy[slice(*np.searchsorted(ticks, [event["ts"], event["ts"] + event["dur"]]))] = True
            return busy

        sending = during("gloo:|nccl")
        computing = during("aten::", lambda event: event["tid"] == steps[0]["tid"])
        phases = {  # A moment belongs to the first phase that claims it.
            "waiting for other ranks": sending & ~computing,
            "data": during(r"enumerate\(DataLoader\)"),
            "optimizer": during(r"Optimizer\."),
            "backward": during("autograd::engine|Backward "),
            "forward": during("forward|Forward "),
            "other": np.ones(len(ticks), bool),
        }
        training = ~during("paused")
        step_ms, free = (stop - start) / 1000 / len(steps) * training.mean(), training
        say(f"profile of rank 0: {step_ms:.1f} ms per step, over {len(steps)} steps. Traces are in {path.parent}.")
        for name, busy in phases.items():
            share, free = (busy & free)[training].mean(), free & ~busy
            say(f"  {name:<24}{share * step_ms:8.1f} ms {share:6.1%}")
        hidden = (sending & computing & phases["backward"])[training].mean() * step_ms
        total = sending[training].mean() * step_ms
        say(f"  communication took {total:.1f} ms, of which {hidden:.1f} ms overlapped backward")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The tracer would announce its every start and stop.
    schedule = torch.profiler.schedule(wait=2, warmup=1, active=5, repeat=1)
    return torch.profiler.profile(schedule=schedule, on_trace_ready=report)
