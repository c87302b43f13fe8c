"""The targets for token sets: their size, and the speed of reading, blending and making them."""

import itertools
import re
import tempfile

import psutil

import shardflow as sf
from tools.bench import behaviour, language_data, turns
from tools.bench import language_contenders as entrants
from tools.bench.contenders import OURS
from tools.bench.language_data import WORKLOAD
from tools.bench.report import marked, show_ratio

_PARTS = ("size", "rows", "blend", "tokenizing")
_ROW_TARGETS = {entrants.MEMORY_MAP: 1, entrants.MEMORY_MAP_AT_ONCE: 1, entrants.TOKENS_LOADER: 6}
_MIB = 1 << 20
_BUDGET = 1 << 30
_WATCHED_BATCHES = 10_000


def _bytes_for_a_token(root):
    """With the indexes and the manifest."""
    with tempfile.TemporaryDirectory(dir=root) as folder:
        made = sf.tokenize(root / "text", folder, language_data.local_tokenizer(), shuffle=True)
        return sum(path.stat().st_size for path in (root / folder).iterdir()) / made.tokens


def _memory_of_blend(root):
    """The most that is resident above the imports."""
    process = psutil.Process()
    before = process.memory_info().rss
    with entrants.blend(root) as loader:
        return max(process.memory_info().rss for _ in itertools.islice(loader, _WATCHED_BATCHES)) - before


class _Parts:
    """Each gives rows of what, a figure, and the target."""

    def __init__(self, options, interpreter):
        self._options = options
        self._interpreter = interpreter
        self._root = options.folder / WORKLOAD

    def _contest(self, case):
        package = self._interpreter.package
        entries = [(name, package) for name in entrants.CASES[case][1]]
        return turns.run_case(case, WORKLOAD, entries, self._options.folder, self._options.passes)[package.name]

    def size(self):
        size = self._interpreter.call(behaviour.fresh, _bytes_for_a_token, self._root)
        yield "stored bytes for each gpt2 token", marked(f"{size:.3f}", size <= 2.1), "2.1"

    def rows(self):
        for case in entrants.ROW_CASES:
            results = self._contest(case)
            for other, target in _ROW_TARGETS.items():
                yield (
                    f"input_ids alone, {case}, against {other}",
                    show_ratio(results, OURS, [other], target),
                    f"{target}x",
                )

    def blend(self):
        ratio = show_ratio(self._contest("blend"), OURS, entrants.LITDATA_BLENDS, 2)
        yield f"all fields from {entrants.SOURCES} sources, against LitData's mix and pack", ratio, "2x"
        memory = self._interpreter.call(behaviour.fresh, _memory_of_blend, self._root)
        yield "its memory above the imports", marked(f"{memory / _MIB:,.0f} MiB", memory <= _BUDGET), "under 1 GiB"

    def tokenizing(self):
        ratio = show_ratio(self._contest("tokenizing"), OURS, [entrants.BARE], 0.85)
        yield "tokenize from Parquet, against the bare tokenizer", ratio, "0.85x"


def measure(options, interpreters):
    """Rows of what, a figure for each interpreter, and the target. Only the working tree, the first, is measured."""
    tree, *others = interpreters
    language_data.build(options.folder / WORKLOAD)
    parts = _Parts(options, tree)
    for part in _PARTS:
        for what, cell, target in getattr(parts, part)() if re.search(options.only, part) else ():
            yield [what, cell, *["not run"] * len(others), target]
