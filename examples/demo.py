"""From photos to a trained network, with no network or server: python examples/demo.py [COUNT]"""

import subprocess
import sys
import tempfile

import classify
import shapes

with tempfile.TemporaryDirectory() as folder:
    shapes.draw_data_set(f"{folder}/photos", int(sys.argv[1]) if sys.argv[1:] else 5000)
    for split in ("train", "val"):
        arguments = ["write", f"photos/{split}", f"shards/{split}", "--labels", "folders", "--max-samples", "1000"]
        print("$ shardflow", *arguments, flush=True)
        subprocess.run([sys.executable, "-m", "shardflow", *arguments], cwd=folder, check=True)
    classify.main([f"{folder}/shards/train", f"{folder}/shards/val", "--checkpoint", f"{folder}/last.pt"])
