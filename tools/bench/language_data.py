"""The workloads of the language case: documents of 200 tokens on average, as ids in each loader's form, and as text."""

import functools
import shutil
import sys

import numpy as np

import shardflow as sf

WORKLOAD = "documents"
TOKENIZER = "openai-community/gpt2"
ROW = 2048
TEXTS = 200_000
_MEAN_LENGTH = 200
_VOCABULARY = 50_256
_SHARDS = 16
_IN_A_SHARD = 32_768
_TOKENS_IN_A_SHARD = _IN_A_SHARD * _MEAN_LENGTH  # whole rows, so that every form has the same ones


def _lengths(random, count):
    """From 20 to 380. Each pair has twice the mean."""
    firsts = random.integers(20, 381, count // 2)
    return np.stack([firsts, 2 * _MEAN_LENGTH - firsts], axis=1).ravel()


def _ids(random, count):
    """Frequent in inverse proportion to their rank, as words are."""
    return (np.exp(random.uniform(np.log(256), np.log(_VOCABULARY), count))).astype(np.uint16)


def _shard(number):
    random = np.random.default_rng(number)
    return np.split(_ids(random, _TOKENS_IN_A_SHARD), np.cumsum(_lengths(random, _IN_A_SHARD))[:-1])


def _documents():
    return (document for number in range(_SHARDS) for document in _shard(number))


def flat_rows(root):
    return np.memmap(root / "flat/tokens.bin", np.uint16, "r").reshape(-1, ROW)


@functools.cache
def expected(root):
    """The count of rows, and the sum of their first tokens."""
    rows = flat_rows(root)
    return len(rows), int(rows[:, 0].sum())


def _as_given(sample):
    return sample


def _token_set(folder):
    sf.tokenize(({"input_ids": ids} for ids in _documents()), folder, _as_given, max_samples=_IN_A_SHARD)


def _flat(folder):
    np.concatenate(list(_documents())).tofile(folder / "tokens.bin")


def _litdata_tokens(number):
    import torch

    yield from map(torch.from_numpy, _shard(number))


def _litdata_rows(folder):
    import litdata

    options = {"chunk_size": _TOKENS_IN_A_SHARD, "item_loader": litdata.TokensLoader()}
    litdata.optimize(_litdata_tokens, list(range(_SHARDS)), str(folder), num_workers=1, **options)


def _litdata_samples(number):
    yield from ({"input_ids": ids} for ids in _shard(number))


def _litdata_documents(folder):
    import litdata

    litdata.optimize(_litdata_samples, list(range(_SHARDS)), str(folder), num_workers=1, chunk_size=_IN_A_SHARD // 8)


def local_tokenizer():
    """So that no pass waits for the network."""
    from huggingface_hub import hf_hub_download

    hf_hub_download(TOKENIZER, "config.json")  # which names the token for a document's end
    return hf_hub_download(TOKENIZER, "tokenizer.json")


def bare_tokenizer():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(local_tokenizer())
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _text(folder):
    import pyarrow.parquet

    tokenizer = bare_tokenizer()
    random = np.random.default_rng(0)
    texts = [tokenizer.decode(_ids(random, length).tolist()) for length in _lengths(random, TEXTS)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), folder / "text.parquet", row_group_size=1000)


_FORMS = {
    "shards": _token_set,
    "flat": _flat,
    "litdata": _litdata_rows,
    "litdata documents": _litdata_documents,
    "text": _text,
}


def build(root):
    """Makes what is not there yet."""
    for name, write in _FORMS.items():
        if not (root / f"{name}.done").exists():
            print(f"building {WORKLOAD} as {name}", file=sys.stderr)
            shutil.rmtree(root / name, ignore_errors=True)
            (root / name).mkdir(parents=True)
            write(root / name)
            (root / f"{name}.done").touch()
