"""The videos workload: ten seconds of 720p H.264 with x264's default structure, made by panning over the photos."""

import io
import os
import re
import shutil
import sys
from pathlib import Path

from PIL import Image

import shardflow as sf

WORKLOAD = "videos"
COUNT = 96
DISTINCT = 4
_SIZE = (1280, 720)
_RATE = 30
_SCENES = 3
_FRAMES_IN_A_SCENE = 100


def _encode(photos, path):
    import av

    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", rate=_RATE, options={"preset": "fast"})
        stream.width, stream.height = _SIZE
        for photo in photos:
            scene = Image.open(io.BytesIO(photo)).convert("RGB").resize((1600, 1000))
            for step in range(_FRAMES_IN_A_SCENE):
                box = 1.5 * step, 0.7 * step, 1280 + 2.8 * step, 720 + 1.4 * step
                output.mux(stream.encode(av.VideoFrame.from_image(scene.resize(_SIZE, Image.Resampling.BILINEAR, box))))
        output.mux(stream.encode())


def lend_ffmpeg(folder):
    """torchcodec brings none. Processes that start from now on find PyAV's under the usual names."""
    import av

    bundled = Path(av.__file__).parents[1] / "av.libs"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path in [*bundled.glob("libav*"), *bundled.glob("libsw*")]:
        (folder / re.sub(r"-\w+(\.so\.\d+).*", r"\1", path.name)).symlink_to(path)
    paths = [folder, bundled, os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(path) for path in paths if path)


def build(root, photo_shards):
    """Unless it is there."""
    if (root / "done").exists():
        return
    print(f"building {WORKLOAD}", file=sys.stderr)
    shutil.rmtree(root, ignore_errors=True)
    (root / "files").mkdir(parents=True)
    photos = [sample["jpg"] for sample in sf.shards(photo_shards).take(DISTINCT * _SCENES)]
    for number in range(DISTINCT):
        _encode(photos[number::DISTINCT], root / f"files/{number}.mp4")
    files = [(root / f"files/{number}.mp4").read_bytes() for number in range(DISTINCT)]
    sf.write(({"mp4": files[number % DISTINCT], "cls": number} for number in range(COUNT)), root / "shards")
    (root / "done").touch()
