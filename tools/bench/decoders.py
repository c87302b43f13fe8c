"""The targets for the recipes that people train: timm's, DINO's, and clips of video."""

import re

from tools.bench import turns, videos
from tools.bench.contenders import OURS, WEBDATASET
from tools.bench.decoder_contenders import CASES, THROUGH_PILLOW, VIDEO_PEERS
from tools.bench.report import show_ratio

# For each case, rows of what, the contender, its peers and the target.
_TARGETS = {
    "timm": [
        ("bicubic crop, flip and RandAugment, against webdataset", OURS, [WEBDATASET], 1.6),
        ("the same, with RandAugment on Pillow images", THROUGH_PILLOW, [WEBDATASET], 1.6),
    ],
    "dino": [("2 + 8 bicubic crops, against webdataset", OURS, [WEBDATASET], 4)],
    "video": [("16 frames at stride 4 from 720p H.264, against the best peer", OURS, VIDEO_PEERS, 1.2)],
}


def measure(options, interpreters):
    """Rows of what, a figure for each interpreter, and the target. Only the working tree, the first, is measured."""
    tree, *others = interpreters
    for case in (case for case in CASES if re.search(options.only, case)):
        workload, names = CASES[case]
        if workload == videos.WORKLOAD:
            videos.build(options.folder / workload, options.folder / "photos/shards")
            videos.lend_ffmpeg(options.folder / "ffmpeg")
        entries = [(name, tree.package) for name in names]
        results = turns.run_case(case, workload, entries, options.folder, options.passes)[tree.package.name]
        for what, name, against, target in _TARGETS[case]:
            yield [what, show_ratio(results, name, against, target), *["not run"] * len(others), f"{target}x"]
