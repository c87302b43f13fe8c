"""From photos to a trained network, with no network or server: python examples/demo.py [COUNT]"""

import subprocess
import sys
import tempfile

import classify
import shapes
import torch

# The network is small. Several threads would wait for each other at every layer, which on a busy machine takes ages.
torch.set_num_threads(1)

with tempfile.TemporaryDirectory() as folder:
    print("Drawing pictures of four shapes", flush=True)
    shapes.draw_data_set(f"{folder}/photos", int(sys.argv[1]) if sys.argv[1:] else 5000)
    for split in ("train", "val"):
        arguments = ["write", f"photos/{split}", f"shards/{split}", "--labels", "folders", "--max-samples", "1000"]
        print("$ shardflow", *arguments, flush=True)
        subprocess.run([sys.executable, "-m", "shardflow", *arguments], cwd=folder, check=True)
    print("Training a small network on them", flush=True)
    classify.main([f"{folder}/shards/train", f"{folder}/shards/val", "--checkpoint", f"{folder}/last.pt"])
