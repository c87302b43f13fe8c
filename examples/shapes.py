"""Draw a small labelled JPEG data set: python examples/shapes.py FOLDER [COUNT]"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES = ("circle", "cross", "square", "triangle")


def picture(shape, rng):
    image = Image.new("RGB", (rng.randint(96, 128), rng.randint(96, 128)), tuple(rng.randint(0, 90) for _ in range(3)))
    draw, colour = ImageDraw.Draw(image), tuple(rng.randint(130, 255) for _ in range(3))
    x, y, r = image.width / 2 + rng.uniform(-12, 12), image.height / 2 + rng.uniform(-12, 12), rng.uniform(18, 32)
    if shape == "circle":
        draw.ellipse((x - r, y - r, x + r, y + r), colour)
    elif shape == "cross":
        draw.line((x - r, y, x + r, y), colour, 9)
        draw.line((x, y - r, x, y + r), colour, 9)
    else:
        draw.regular_polygon((x, y, r), 4 if shape == "square" else 3, rng.uniform(0, 120), colour)
    return image


def draw_data_set(root, count):
    """FOLDER/train/CLASS/*.jpg, and a fifth as many in FOLDER/val."""
    for split, total in (("train", count), ("val", count // 5)):
        rng = random.Random(split)
        for i in range(total):
            folder = Path(root, split, SHAPES[i % len(SHAPES)])
            folder.mkdir(parents=True, exist_ok=True)
            picture(folder.name, rng).save(folder / f"{i}.jpg")


if __name__ == "__main__":
    draw_data_set(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 5000)
