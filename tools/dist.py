"""Build the sdist, and from it a wheel that bundles libjpeg-turbo, into dist/. Then try each way to install.

python -m tools.dist [--check wheel git no-compiler oldest] [--python PYTHON] [--torch REQUIREMENT]

Each check makes a clean environment away from the checkout and runs the main job in it. The wheel works on
systems whose glibc is as new as this one's, so build releases in a manylinux image.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
DIST = ROOT / "dist"
JOB = """
import pathlib, subprocess, sys, warnings
from PIL import Image
import shardflow as sf
from shardflow import native

assert sys.prefix in sf.__file__ and pathlib.Path(sf.__file__).with_name("py.typed").exists()
for i in range(20):
    pathlib.Path(f"photos/{i % 2}").mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (300, 200), (10 * i, 0, 0)).save(f"photos/{i % 2}/{i}.JPEG")
subprocess.run([sys.prefix + "/bin/shardflow", "write", "photos", "shards", "--labels", "folders"], check=True)
with warnings.catch_warnings(record=True) as told:
    pipe = sf.shards("shards").shuffle().decode(jpg=sf.image.RandomResizedCrop(224)).to_tuple("jpg", "cls").batch(8)
for mode in ("thread", "process"):
    assert [x.shape for x, _ in sf.Loader(pipe, device="auto", mode=mode)] == [(n, 3, 224, 224) for n in (8, 8, 4)]
assert (bool(native.extension), len(told)) == ((False, 1) if sys.argv[1] == "no-compiler" else (True, 0))
assert sys.argv[1] != "wheel" or "shardflow.libs/libjpeg" in pathlib.Path("/proc/self/maps").read_text()
print(sys.argv[1], "works on Python", sys.version.split()[0])
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def build():
    shutil.rmtree(DIST, ignore_errors=True)
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    run(sys.executable, "-m", "pip", "install", "-q", "build", "auditwheel", "patchelf")
    run(
        sys.executable,
        "-m",
        "build",
        "--outdir",
        DIST,
        ROOT,
        env=tools | {"SHARDFLOW_REQUIRE_EXTENSION": "1"},
        stdout=subprocess.DEVNULL,
    )
    (unbundled,) = DIST.glob("*.whl")
    run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", DIST, unbundled, env=tools)
    unbundled.unlink()
    print(*sorted(DIST.iterdir()), sep="\n")


def lower_bounds():
    declared = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    return [requirement.replace(">=", "==") for requirement in re.findall(r'"(.+?)"', declared)]


def check(way, python, torch):
    (wheel,) = DIST.glob("*.whl")
    requirements = {"wheel": [torch, wheel], "oldest": [*lower_bounds(), wheel]}.get(
        way, [torch, f"git+{ROOT.as_uri()}"]
    )
    # A compiler that always fails stands for none.
    environment = os.environ | ({} if way == "git" else {"CC": "false"}) | {"SHARDFLOW_REQUIRE_EXTENSION": ""}
    with tempfile.TemporaryDirectory() as folder:
        run(python, "-m", "venv", f"{folder}/env")
        run(f"{folder}/env/bin/pip", "install", "-q", "--no-compile", *requirements, env=environment, cwd=folder)
        run(f"{folder}/env/bin/python", "-c", JOB, way, cwd=folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", nargs="+", default=[], choices=["wheel", "git", "no-compiler", "oldest"])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--torch", default="torch==2.13.0")
    options = parser.parse_args()
    build()
    for way in options.check:
        check(way, options.python, options.torch)
