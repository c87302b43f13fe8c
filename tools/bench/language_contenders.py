"""The contenders of the language case: rows of tokens, a blend of them, and tokenizing."""

import functools
import itertools
import shutil
import tempfile

import numpy as np
import torch

import shardflow as sf
from tools.bench import language_data, peers
from tools.bench.contenders import OURS, Done
from tools.bench.language_data import ROW, TEXTS, WORKLOAD

SOURCES = 200
MEMORY_MAP = "np.memmap, row by row"
MEMORY_MAP_AT_ONCE = "np.memmap, a batch at once"
TOKENS_LOADER = "LitData, TokensLoader"
BARE = "bare tokenizer"
_BLENDED_BATCH = 32
_BLENDED_ROWS = 640  # in a pass
_TEXTS_IN_A_CALL = 1000


class _EveryRow:
    """A pass that gives each row once, in batches of int64."""

    def __init__(self, root, batches):
        self.expected = language_data.expected(root)
        self._batches = batches

    def __call__(self):
        for rows in self._batches():
            assert rows.shape[1:] == (ROW,) and rows.dtype == torch.int64
            yield Done((len(rows), int(rows.numpy()[:, 0].sum())))


def our_rows(size, workload, root):
    loader = sf.Loader(sf.tokens(root / "shards", ROW, fields="input_ids").shuffle().batch(size))
    return _EveryRow(root, lambda: (batch["input_ids"] for batch in loader))


def _row_by_row(rows, numbers):
    """As a dataset's __getitem__ and the default collate do."""
    return torch.stack([torch.from_numpy(rows[number].astype(np.int64)) for number in numbers.tolist()])


def _at_once(rows, numbers):
    return torch.from_numpy(rows[numbers].astype(np.int64))


def memory_map(take, size, workload, root):
    rows = language_data.flat_rows(root)
    random = np.random.default_rng(0)

    def batches():
        order = random.permutation(len(rows))
        for first in range(0, len(rows), size):
            yield take(rows, order[first : first + size])

    return _EveryRow(root, batches)


def tokens_loader(size, workload, root):
    import litdata as ld

    dataset = ld.StreamingDataset(
        str(root / "litdata"), item_loader=ld.TokensLoader(ROW), shuffle=True, drop_last=False
    )
    loader = ld.StreamingDataLoader(dataset, batch_size=size, **peers.WORKERS)
    return _EveryRow(root, lambda: (batch.long() for batch in loader))


class _Blended:
    """A pass is the next rows of an endless stream. Each has its documents' positions and edges."""

    def __init__(self, batches, edges, rows):
        self.expected = rows, None
        self._batches = iter(batches)
        self._edges = edges

    def __call__(self):
        for batch in itertools.islice(self._batches, self.expected[0] // _BLENDED_BATCH):
            assert batch["input_ids"].shape == batch["position_ids"].shape == (_BLENDED_BATCH, ROW)
            assert len(batch[self._edges]) == _BLENDED_BATCH
            yield Done((_BLENDED_BATCH, None))


_WEIGHTS = {f"source {number}": 1 + number % 7 for number in range(SOURCES)}


def blend(root):
    """Each source opens the set for itself, and shuffles it in its own way."""
    sources = {name: sf.tokens(root / "shards", ROW, seed=seed).shuffle() for seed, name in enumerate(_WEIGHTS)}
    return sf.Loader(sf.mix(sources, _WEIGHTS, exact=True).batch(_BLENDED_BATCH))


def our_blend(workload, root):
    """Its passes are longer, so that what it read ahead between them does not count for much."""
    return _Blended(blend(root), "segment_ids", 100 * _BLENDED_ROWS)


def litdata_blend(lanes, runner, workload, root):
    """By default it would decode 256 documents for each that it takes, at half of the speed."""
    import litdata as ld
    from litdata.pipeline import Pipeline

    sources = {name: ld.StreamingDataset(str(root / "litdata documents"), batch_decode=0) for name in _WEIGHTS}
    pipe = Pipeline.mix(sources, weights=_WEIGHTS, num_lanes=lanes, exhaustion_policy="repeat")
    pipe = pipe.pack(ROW).batch(_BLENDED_BATCH, drop_last=True)
    workers = 1 if runner == "inline" else peers.CORES
    return _Blended(pipe.with_runtime(runner=runner, num_workers=workers), "cu_seqlens", _BLENDED_ROWS)


def _of_all_texts(one_pass):
    one_pass.expected = TEXTS, None
    return one_pass


def our_tokenizing(workload, root):
    def one_pass():
        folder = tempfile.mkdtemp(dir=root)
        yield Done((sf.tokenize(root / "text", folder, tokenizer).documents, None))
        shutil.rmtree(folder)

    tokenizer = language_data.local_tokenizer()
    return _of_all_texts(one_pass)


def bare_tokenizer(workload, root):
    """From memory, by the call that skips the offsets, and without taking the ids out of its results."""
    import pyarrow.parquet

    tokenizer = language_data.bare_tokenizer()
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    texts = pyarrow.parquet.read_table(root / "text/text.parquet")["text"].to_pylist()

    def one_pass():
        for first in range(0, TEXTS, _TEXTS_IN_A_CALL):
            yield Done((len(encode(texts[first : first + _TEXTS_IN_A_CALL])), None))

    return _of_all_texts(one_pass)


def _in_batches_of(size):
    makers = {
        OURS: our_rows,
        MEMORY_MAP: functools.partial(memory_map, _row_by_row),
        MEMORY_MAP_AT_ONCE: functools.partial(memory_map, _at_once),
        TOKENS_LOADER: tokens_loader,
    }
    return {name: functools.partial(make, size) for name, make in makers.items()}


LITDATA_BLENDS = {
    f"LitData's pipeline, {lanes} lanes, {runner}": functools.partial(litdata_blend, lanes, runner)
    for lanes, runner in ((1, "inline"), (peers.CORES, "thread"))
}
ROW_CASES = {f"rows in batches of {size}": (WORKLOAD, _in_batches_of(size)) for size in (256, 32)}

# As contenders.CASES
CASES = {
    **ROW_CASES,
    "blend": (WORKLOAD, {OURS: our_blend, **LITDATA_BLENDS}),
    "tokenizing": (WORKLOAD, {OURS: our_tokenizing, BARE: bare_tokenizer}),
}
