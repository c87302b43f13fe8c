"""The targets for views and joins: what is read, how fast, and what it takes to make and open them."""

import csv
import functools
import json
import re
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import shardflow as sf
from tools.bench import behaviour, data, slow_s3, turns, view_contenders, view_tables
from tools.bench.report import marked, show_ratio
from tools.bench.view_contenders import ALL, CHOSEN, EVERY_PHOTO, FILTERS, FLOOR, JOIN, VIEW

_PARTS = ("bytes", "local", "remote", "tables", "opening")
_WITH_PHOTOS = {"bytes", "local", "remote"}
_SHARDS = 100_000
_GIB = 1 << 30


def _chosen_parts(pattern):
    return [part for part in _PARTS if re.search(pattern, part)]


def needs_photos(pattern):
    return not _WITH_PHOTOS.isdisjoint(_chosen_parts(pattern))


def _has_views():
    return hasattr(sf, "select")


def _derive(photos):
    """The view and the captions are made anew for each run, since that is quick."""
    sf.select(photos / "shards", photos / "view", keys=list(map(data.key, CHOSEN)), overwrite=True)
    with open(photos / "captions.csv", "w", newline="") as file:
        csv.writer(file).writerows([("key", "txt"), *((data.key(i), data.caption(i)) for i in EVERY_PHOTO)])
    sf.attach(photos / "shards", photos / "captions", photos / "captions.csv", overwrite=True)


def _share_read(contender, photos):
    """From opening the shards to closing the loader after one epoch, as a share of the TARs."""
    before = behaviour.bytes_read()
    one_epoch = contender("photos", photos)
    with one_epoch.loader:
        for _ in one_epoch():
            pass
    return (behaviour.bytes_read() - before) / sum(Path(path).stat().st_size for path in data.shard_paths(photos))


def _opening_seconds(folder, view, samples):
    def open_it():
        assert len(sf.shards(folder, view=view)) == samples

    return timeit.repeat(open_it, "gc.enable()", number=1, repeat=2)[-1]  # the first also loads code


def _fake_view(folder, chosen):
    """Of behaviour's manifest, with so many samples of each shard. Opening a view does not read its records."""
    entries = json.loads((folder / "shardflow.json").read_text())["shards"]
    counts = {"samples": chosen, "items": chosen, "bytes": chosen * 100_000, "portions": 1, "length": 2 * chosen + 14}
    shards = {name: [count] * len(entries) for name, count in counts.items()}
    shards["content"] = [entry["index"] for entry in entries]
    shards["hash"] = [f"{number:016x}" for number in range(len(entries))]
    content = {"format": "shardflow-view", "version": 1, "source": "", "made_with": {}, "drawn": False}
    view = folder / "view"
    view.mkdir()
    (view / "shardflow.view.json").write_text(json.dumps(content | {"shards": shards}))
    return view


def _show_job(runs):
    seconds = statistics.median(seconds for seconds, _ in runs)
    peak = max(peak for _, peak in runs)
    return marked(f"{seconds:,.1f} s, {peak / _GIB:.2f} GiB", seconds < 300 and peak < 2 * _GIB)


def _show_growth(small_runs, large_runs):
    small, large = (statistics.median(seconds for seconds, _ in runs) for runs in (small_runs, large_runs))
    return f"{large / (10 * small):.2f}x"


def _show_opening(view_runs, manifest_runs):
    view = statistics.median(view_runs)
    manifest = statistics.median(manifest_runs)
    return marked(f"{view / manifest:.2f}x ({view:.2f} against {manifest:.2f} s)", view < 0.5)


class _Parts:
    """The parts of the case, on the versions that have views. Each gives rows of what, their cells, and the target."""

    def __init__(self, options, interpreters):
        self._root = options.folder
        self._photos = options.folder / "photos"
        self._passes = options.passes
        self._keys = options.keys
        self._interpreters = interpreters

    def _in_turns(self, what, measurements):
        """Calls each with each interpreter, round after round. Gives each interpreter's results, without the first."""
        found = {interpreter: {name: [] for name in measurements} for interpreter in self._interpreters}
        for number in range(self._passes + 1):
            for name, measure_on in measurements.items():
                for interpreter in self._interpreters:
                    result = measure_on(interpreter)
                    print(f"{what}, pass {number}: {name} ({interpreter.name}): {result}", file=sys.stderr)
                    if number:
                        found[interpreter][name].append(result)
        return list(found.values())

    def _contest(self, case):
        workload, names = view_contenders.CASES[case]
        entries = [(name, interpreter.package) for name in names for interpreter in self._interpreters]
        return list(turns.run_case(case, workload, entries, self._root, self._passes).values())

    def bytes(self):
        for what, contender, target in (
            ("a random 5% of photos", functools.partial(view_contenders.viewed, epochs=1), 0.15),
            ("photos, with fields= naming only the label", view_contenders.only_labels, 0.05),
            ("photos, with fields= naming only a joined caption", view_contenders.only_captions, 0.05),
        ):
            shares = [each.call(behaviour.fresh, _share_read, contender, self._photos) for each in self._interpreters]
            cells = [marked(f"{share:.1%}", share < target) for share in shares]
            yield f"bytes read: {what}", cells, f"under {target:.0%}"

    def local(self):
        results = self._contest("local views")
        for name, what in {VIEW: "a random 5% of photos", JOIN: "photos with a joined caption"}.items():
            yield f"rate: {what}, against all photos", [show_ratio(each, name, [ALL], 0.9) for each in results], "0.9x"

    def remote(self):
        with slow_s3.serving(self._root, BENCH_VIEW_URL=self._photos / "view"):
            results = self._contest("remote views")
        cells = [show_ratio(each, VIEW, FILTERS, 4) for each in results]
        yield "rate: a random 5% of remote photos, against filter", cells, "4x"
        yield "its floor, against filter", [show_ratio(each, FLOOR, FILTERS, 0) for each in results], ""

    def tables(self):
        small, large = view_tables.build(self._root, self._keys)

        def run(job, inputs, interpreter):
            return view_tables.run(job, inputs, interpreter.package, self._root)

        for job in ("select", "attach"):
            results = self._in_turns(job, {each.count: functools.partial(run, job, each) for each in (small, large)})
            for count in (small.count, large.count):
                cells = [_show_job(each[count]) for each in results]
                yield f"{job} by a shuffled table of {count:,} keys", cells, "under 300 s and 2 GiB"
            cells = [_show_growth(each[small.count], each[large.count]) for each in results]
            yield f"{job}: time for a key, at {large.count:,} against {small.count:,}", cells, "about 1x"

    def opening(self):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            behaviour.fake_manifest(folder, _SHARDS)

            def run(view, in_a_shard, interpreter):
                return interpreter.call(behaviour.fresh, _opening_seconds, folder, view, _SHARDS * in_a_shard)

            view = functools.partial(run, _fake_view(folder, 500), 500)
            results = self._in_turns("opening", {"view": view, "manifest": functools.partial(run, None, 10_000)})
        cells = [_show_opening(each["view"], each["manifest"]) for each in results]
        yield f"opening a view of {_SHARDS:,} shards, against its manifest alone", cells, "as a manifest: under 0.5 s"


def measure(options, interpreters, has_photos):
    """Rows of what, a figure for each interpreter, and the target. The first interpreter is the working tree's."""
    able = [interpreter for interpreter in interpreters if interpreter.call(_has_views)]
    unable = ["has no views"] * (len(interpreters) - len(able))
    if has_photos and needs_photos(options.only):
        able[0].call(_derive, options.folder / "photos")
    parts = _Parts(options, able)
    for part in _chosen_parts(options.only):
        if part in _WITH_PHOTOS and not has_photos:
            print(f"views: leaving out the part {part!r}, which needs --photos", file=sys.stderr)
            continue
        for what, cells, target in getattr(parts, part)():
            yield [what, *cells, *unable, target]
