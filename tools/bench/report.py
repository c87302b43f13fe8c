"""The results as Markdown tables, and as a chart."""

from tools.bench import contenders as c


def marked(text, is_met):
    return text if is_met else f"{text}, **missed**"


def show_ratio(results, name, others, target):
    rate = results[name]["rate"]
    other = max(results[each]["rate"] for each in others)
    return marked(f"{rate / other:.2f}x ({rate:,.0f} against {other:,.0f} a second)", rate >= target * other)


def table(header, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows]) + "\n"


def case_table(case, results):
    rows = [
        [name, f"{r['rate']:,.0f}", f"{r['cpu'] * 1e6:,.1f}", f"{r['first']:.2f}", f"{r['memory'] / 2**20:,.0f}"]
        for name, r in sorted(results.items(), key=lambda item: -item[1]["rate"])
    ]
    return table([case, "samples/s", "CPU µs a sample", "first batch, s", "peak memory, MiB"], rows)


def _peers(results):
    return [name for name in results if not name.startswith((c.OURS, "floor", c.WEBDATASET))]


_BEST = "the best other peer"
_TARGETS = [
    ("photos", c.OURS, c.WEBDATASET, 2.5),
    ("photos", c.OURS, _BEST, 1.3),
    ("records", c.OURS, c.WEBDATASET, 25),
    ("records", c.OURS, "DataLoader, LMDB", 2.5),
    ("records", c.LAMBDA, c.WEBDATASET, 16),
    ("records", c.SEEDED, c.WEBDATASET, 8),
    ("records", c.STREAMED, c.WEBDATASET, 20),
    ("records", c.PLUG_IN, c.WEBDATASET, 3),
    ("tokens", c.OURS, c.WEBDATASET, 25),
    ("tokens", c.OURS, _BEST, 2.5),
    ("writing", c.OURS, c.WEBDATASET, 8),
    ("remote", c.OURS, c.OPEN, 4),
    ("remote", c.OURS, c.RANGES, 0.8),
]


def targets_table(cases):
    rows = []
    for case, name, other, target in _TARGETS:
        results = cases.get(case, {})
        peer = max(_peers(results), key=lambda peer: results[peer]["rate"], default=None) if other == _BEST else other
        if name in results and peer in results:
            ratio = results[name]["rate"] / results[peer]["rate"]
            rows.append(
                [case, name, peer, f"{ratio:.2f}x", f"{target:g}x" + ("" if ratio >= target else ", **missed**")]
            )
    return table(["case", "contender", "against", "measured", "target"], rows) if rows else ""


def _compared(now, before, digits, mark):
    """`mark` takes the ratio, and says what is wrong with it, if anything."""
    text = f"{now / before:.2f}x ({now:,.{digits}f} against {before:,.{digits}f})"
    return text + (f", **{word}**" if (word := mark(now / before)) else "")


def against_table(cases, commit_cases, commit):
    """The working tree's figures over the commit's, marked where they are more than 10% worse."""
    rows = []
    for case, results in commit_cases.items():
        for name, before in results.items():
            now = cases[case][name]
            rate = _compared(now["rate"], before["rate"], 0, lambda ratio: ratio < 0.9 and "slower")
            cpu = _compared(now["cpu"] * 1e6, before["cpu"] * 1e6, 1, lambda ratio: ratio > 1.1 and "slower")
            sizes = (now["resident"] / 2**20, before["resident"] / 2**20)
            memory = _compared(*sizes, 0, lambda ratio: ratio > 1.1 and "larger")
            rows.append([case, name, rate, cpu, memory])
    header = [f"working tree against {commit}", "contender", "samples/s", "CPU µs a sample", "peak resident, MiB"]
    return table(header, rows)


def chart(cases, path):
    from matplotlib.figure import Figure

    shown = [case for case in ("photos", "records", "tokens") if case in cases]
    figure = Figure((4.4 * len(shown), 3.4), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown):
        rates = sorted((r["rate"], name) for name, r in cases[case].items() if not name.startswith("floor"))
        colours = ["#1f6fb2" if name.startswith(c.OURS) else "#a8b0b8" for _, name in rates]
        bars = axes.barh([name for _, name in rates], [rate for rate, _ in rates], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
        axes.set(title=f"{case}, samples/s", xticks=[], xlim=(0, rates[-1][0] * 1.25))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
