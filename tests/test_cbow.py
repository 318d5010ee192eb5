"""What is particular to cbow_ddp.py. The promises' tests run it too."""

import json
from collections import Counter
from urllib.parse import unquote_to_bytes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gensim.models import KeyedVectors
from gensim.test.utils import datapath
from helpers import metrics, refused, run, settings, tiny, weights
from hypothesis import given
from hypothesis import strategies as st

import cbow_ddp
import common

quick = pytest.mark.quick


def config(*flags):
    return settings("--preset", "laptop", *flags, script="cbow_ddp")


def dataset_of(lengths, cfg, subsample=0.0):
    """Each position has an id of its own, so an id says where it came from."""
    ends = np.cumsum(lengths)
    tokens = common.Tokens([np.arange(ends[-1])], ends, ends)
    return cbow_ddp.CBOWDataset(tokens, torch.ones(ends[-1], dtype=torch.long), cfg, subsample)


def windows_in(batch, window):
    """(centre, context, negatives) by plain loops."""
    for ids, negatives in zip(*(tensor.tolist() for tensor in batch), strict=True):
        yield ids.pop(window), [i for i in ids if i != common.IGNORE], negatives


def one_epoch(dataset, cfg):
    steps = -(-len(dataset) // dataset.spans_per_step)
    spans = (common.global_batch(step, len(dataset), dataset.spans_per_step, 0) for step in range(steps))
    batches = (batch for some in spans for batch in dataset[some, 0])
    return sorted(window[:2] for batch in batches for window in windows_in(batch, cfg.window_size))


def brute_force(documents, window):
    return [
        (centre, words[max(i - window, 0) : i] + words[i + 1 : i + 1 + window])
        for words in documents
        for i, centre in enumerate(words)
        if len(words) > 1
    ]


@quick
@given(
    lengths=st.lists(st.integers(1, 3) | st.integers(1, 90), min_size=1, max_size=6),
    window=st.integers(1, 6),
    batch=st.sampled_from([1, 24, 64, 1024]),
)
def test_an_epoch_is_the_brute_force_list_of_windows(lengths, window, batch):
    cfg = config("--window-size", window, "--global-batch-size", batch)
    documents = [part.tolist() for part in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])]
    assert one_epoch(dataset_of(lengths, cfg), cfg) == brute_force(documents, window)


@quick
def test_subsampling_thins_the_text_before_windows_are_cut():
    cfg = config("--global-batch-size", 256)
    found = one_epoch(dataset_of([20_000], cfg, subsample=0.25 / 20_000), cfg)  # keeps sqrt(0.25) + 0.25
    kept = [centre for centre, _ in found]
    assert len(kept) == pytest.approx(15_000, rel=0.02) and found == brute_force([kept], 5)


@quick
def test_negatives_follow_counts_to_the_power_three_quarters():
    tokens = common.Tokens([np.zeros(2**16, int)], np.array([2**16]), np.array([2**16]))
    dataset = cbow_ddp.CBOWDataset(tokens, torch.tensor([1, 0, 16, 81]), config(), 0)
    drawn = dataset[np.arange(len(dataset)), 0][0][1].flatten()
    assert (drawn.bincount() / len(drawn)).tolist() == pytest.approx([1 / 36, 0, 8 / 36, 27 / 36], abs=0.01)


@quick
def test_a_positions_draws_depend_on_the_epoch_and_not_on_its_batch():
    dataset = dataset_of([700, 300], config("--batch-size", 100), subsample=0.25 / 1000)

    def drawn(*shares, epoch=0):
        batches = [batch for spans in shares for batch in dataset[np.array(spans), epoch]]
        assert max(len(windows) for windows, _ in batches) <= 100
        return sorted(window for batch in batches for window in windows_in(batch, 5))

    assert drawn(range(8)) == drawn([7, 2, 5], [0, 6, common.PAD], [3, 1, 4], [common.PAD])
    first, second = ({centre: negatives for centre, _, negatives in drawn(range(8), epoch=n)} for n in (0, 1))
    assert first.keys() != second.keys() and all(first[centre] != second.get(centre) for centre in first)


@quick
@pytest.mark.parametrize("loss", ["negative", "softmax"])
@pytest.mark.parametrize("weighted", [True, False])
def test_losses_and_gradients_equal_plain_autograd(loss, weighted):
    cfg = config(
        "--loss", loss, "--weigh-by-distance", weighted, "--vocab-size", 50, "--emb-dim", 8, "--window-size", 3
    )
    model, dataset = cbow_ddp.CBOWModel(cfg), dataset_of([2, 1, 47], cfg)
    batch, (inputs, outputs), plain = dataset[np.arange(1), 0][0], model.parameters(), 0
    for centre, context, negatives in windows_in(batch, 3):
        shares = torch.tensor([4.0 - abs(i - centre) if weighted else 1.0 for i in context])
        scores = outputs @ (shares / shares.sum() @ inputs[context])
        if loss == "softmax":
            plain -= scores.log_softmax(0)[centre]
        else:
            noise = F.logsigmoid(-scores[[i for i in negatives if i != centre]]).sum()
            plain -= F.logsigmoid(scores[centre]) + noise
    results = [(value, *torch.autograd.grad(0.3 * value, (inputs, outputs))) for value in (model(*batch), plain)]
    torch.testing.assert_close(*results)


@quick
def test_words():
    text = "Don’t STOP—naïve nai\u0308ve, 三国x カナ हिन्दी 3.5 'tis"
    assert cbow_ddp.split_words(text) == "don't stop naïve naïve 三 国 x カ ナ हिन्दी 3 5 tis".split()


@quick
def test_batch_size_1_on_very_short_lines(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "aa bb"}\n{"text": "cc"}\n{"text": "bb cc aa"}\n' * 10)
    flags = "--preset laptop --global-batch-size 1 --batch-size 1 --epochs 1 --subsample 0 --split 100,0".split()
    run("cbow_ddp", *flags, "--data", tmp_path / "a.jsonl", "--out-dir", tmp_path / "run")
    assert metrics(tmp_path / "run", "tokens_seen")[-1] == (90, 50)  # "cc" alone has no context


@quick
def test_the_last_word_of_a_20000_word_line_is_trained(tmp_path):
    (tmp_path / "a.txt").write_text("aa bb " * 9999 + "aa last")
    flags = "--preset laptop --epochs 1 --min-count 1 --subsample 0 --split 100,0 --emb-dim 8".split()
    run("cbow_ddp", *flags, "--data", tmp_path / "a.txt", "--out-dir", tmp_path / "run")
    torch.manual_seed(123)
    untrained = cbow_ddp.CBOWModel(config(*flags, "--vocab-size", 3))
    assert metrics(tmp_path / "run", "tokens_seen")[-1][1] == 20_000
    moved = (weights(tmp_path / "run")["embedding.weight"][2] - untrained.embedding.weight[2]).abs()
    assert moved.min() > 0 and moved.max() < 0.2


@pytest.fixture(scope="module")
def trained(english, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    (folder / "a.txt").write_text(english, "utf-8")
    run("cbow_ddp", "--preset", "laptop", "--data", folder / "a.txt", "--out-dir", folder / "run", "--min-count", 1)
    return folder / "run"


def in_gensim(folder, path):
    run("cbow_ddp", "export", "--out-dir", folder, "--to", path)
    return KeyedVectors.load_word2vec_format(path, binary=path.suffix == ".bin")


@pytest.mark.parametrize("name", ["vectors.txt", "vectors.bin"])
def test_gensim_loads_the_export_and_finds_the_same_neighbours(name, trained, tmp_path):
    theirs = in_gensim(trained, tmp_path / name)
    assert np.array_equal(theirs.vectors, weights(trained)["embedding.weight"])
    lines = run("cbow_ddp", "neighbors", "List", "class", "-", "object", "+", "function", "--out-dir", trained).out
    found = [line.split()[0] for line in lines.splitlines() if line.startswith(" ")]
    assert found == [w for w, _ in theirs.most_similar("list") + theirs.most_similar(["class", "function"], ["object"])]
    assert "'zzzz' is not in the vocabulary" in refused("cbow_ddp", "neighbors", "zzzz", "--out-dir", trained)


def test_eval_agrees_with_gensim(trained, tmp_path):
    theirs = in_gensim(trained, tmp_path / "vectors.bin")
    # So small a corpus gets hardly a real analogy right. Add some whose answer is gensim's first or second guess.
    triples = np.random.default_rng(0).choice(theirs.index_to_key[:300], (60, 3), replace=False).tolist()
    made = [f"{a} {b} {c} {theirs.most_similar([b, c], [a])[i % 2][0]}\n" for i, (a, b, c) in enumerate(triples)]
    with open(datapath("questions-words.txt")) as real:
        (tmp_path / "questions.txt").write_text(real.read() + ": made\n" + "".join(made), "utf-8")
    files = [str(tmp_path / "questions.txt"), datapath("wordsim353.tsv"), datapath("simlex999.txt")]
    ours = json.loads(run("cbow_ddp", "eval", "--out-dir", trained, "--data", *files).out)
    assert 0 < ours[files[0]]["accuracy"] == pytest.approx(theirs.evaluate_word_analogies(files[0])[0])
    for name in files[1:]:
        assert ours[name]["spearman"] == pytest.approx(theirs.evaluate_word_pairs(name)[1].statistic)


def test_eval_scores_every_word_of_a_text(trained, corpus):
    result = json.loads(run("cbow_ddp", "eval", "--out-dir", trained, "--data", corpus).out)
    known = json.loads((trained / "tokenizer" / "words.json").read_text())
    assert result["tokens"] == sum(
        n for word, n in Counter(cbow_ddp.split_words(corpus.read_text())).items() if word in known
    )


@quick
def test_eval_draws_as_many_negatives_as_the_run_did(corpus, tmp_path):
    """An untrained model says 50:50 to every question."""
    run("cbow_ddp", *tiny("cbow_ddp", corpus, tmp_path, "--negatives", 1, "--lr", 1e-9))
    result = json.loads(run("cbow_ddp", "eval", "--out-dir", tmp_path, "--data", corpus).out)
    assert result["loss"] == pytest.approx(2 * np.log(2), abs=0.05)


def test_subword_vectors_survive_export_plot_and_start_a_gpt(corpus, tmp_path):
    (tmp_path / "a.txt").write_text("It costs $$ or $\\x$ 三. " * 99, "utf-8")
    subwords = ("--tokenizer", "gpt2", "--vocab-size", 1000)
    run("cbow_ddp", *tiny("cbow_ddp", tmp_path / "a.txt", tmp_path / "run", *subwords))
    flags = tiny(
        "gpt_ddp", corpus, tmp_path / "gpt", *subwords, "--init-embeddings", next(tmp_path.glob("run/*epoch1.pth"))
    )
    pieces = common.load_tokenizer(settings(*subwords)).pieces
    assert [*map(unquote_to_bytes, in_gensim(tmp_path / "run", tmp_path / "a.vec").index_to_key)] == pieces
    assert "(1000, 16)" in refused("gpt_ddp", *flags, "--emb-dim", 32)
    run("gpt_ddp", *flags, "--lr", 1e-12)
    torch.testing.assert_close(weights(tmp_path / "gpt")["tok_emb.weight"][:1000], torch.load(flags[-1])["weight"])


@quick
def test_words_with_dollar_signs_plot_as_text(tmp_path):
    model = cbow_ddp.CBOWModel(config("--vocab-size", 3))
    cbow_ddp.Vectors(model, cbow_ddp.WordTokenizer(["$\\nonsense$", "$$", "$^$"])).plot(tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes()[:4] == b"\x89PNG"


def test_the_flags_of_minimind_on_chinese_json_lines(corpus_dir, tmp_path):
    lines = [line for line in (corpus_dir / "three-kingdoms.txt").read_text("utf-8").split() if len(line) > 9][:20]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    flags = """--preset minimind --epochs 2 --batch_size 64 --accumulation_steps 4 --learning_rate 5e-4 --grad_clip 1.0
        --dim 768 --window_size 5 --vocab_size 6401 --max_seq_len 512 --device cpu --dtype float32 --log_interval 1
        --save_interval 100 --wandb_project x --num_workers 1 --ddp --local_rank -1 --split 100,0""".split()
    tokenizer = corpus_dir / "minimind_tokenizer"
    result = run(
        "cbow_ddp", *flags, "--tokenizer", tokenizer, "--data_path", tmp_path / "a.jsonl", "--out_dir", tmp_path / "out"
    )
    assert "max_seq_len, num_workers, ddp, local_rank" in result.err and "--vocab-size 6401 has no effect" in result.err
    for epoch in (1, 2):
        saved = torch.load(tmp_path / "out" / f"word2vec_embedding_dim768_vocab6400_epoch{epoch}.pth")
        torch.nn.Embedding(6400, 768).load_state_dict(saved)
    state = weights(tmp_path / "out")
    assert state["counts"][1:3].tolist() == [20, 20]  # <s> and </s> around each document
    assert metrics(tmp_path / "out", "tokens_seen")[-1][1] == 2 * state["counts"].sum()
    assert metrics(tmp_path / "out")[0][1] == pytest.approx(np.log(6400), abs=0.01)
