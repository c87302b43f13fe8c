"""A chain for each stage, over samples with a "cls". Fixtures pin their batches, so add to them but change none."""


def documents(sample):
    return [{"cls": sample["cls"] * 10 + i} for i in range(sample["cls"] % 4)]


def tokens(sample):
    return {"tokens": [sample["cls"] * 100 + i + 1 for i in range(sample["cls"] % 9)]}


def fragile(sample):
    return {"cls": sample["cls"] + 0 // (sample["cls"] % 5)}


def numbers(pipe):
    return pipe.to_tuple("cls")


CHAINS = {
    "samples": lambda p: p,
    "batch": lambda p: numbers(p).batch(4),
    "drop_last": lambda p: numbers(p).batch(4, drop_last=True),
    "batches of batches": lambda p: numbers(p).batch(2).batch(3, collate=list),
    "map": lambda p: p.map(lambda s, rng: (s["cls"], rng.random()), rng=True).batch(5),
    "map after batch": lambda p: numbers(p).batch(5).map(lambda b, rng: (b, rng.random()), rng=True),
    "map_dict and rename": lambda p: p.map_dict(cls=str).rename(name="cls").batch(6),
    "filter": lambda p: numbers(p.filter(lambda s: s["cls"] % 3)).batch(4),
    "filter, unbatched": lambda p: numbers(p.filter(lambda s: s["cls"] % 3)),
    "split": lambda p: numbers(p.split(0.7, 0.3)[0]).batch(3),
    "batch and unbatch": lambda p: numbers(p).batch(4).unbatch().batch(5),
    "rebatch": lambda p: numbers(p).batch(4).map(lambda b: (b[0] * 2,)).unbatch().batch(3),
    "take": lambda p: numbers(p).take(9).batch(2),
    "take batches": lambda p: numbers(p).batch(2).take(5),
    "take after filter": lambda p: numbers(p.filter(lambda s: s["cls"] % 3)).take(7).batch(2),
    "take, shuffle": lambda p: numbers(p).batch(2).take(6).shuffle(),
    "repeat": lambda p: numbers(p).repeat(2).batch(7),
    "repeat batches": lambda p: numbers(p).batch(10).repeat(2),
    "take of endless": lambda p: numbers(p).take(5).repeat().batch(3).take(6),
    "flat_map": lambda p: numbers(p.flat_map(documents)).batch(5),
    "shuffle buffer": lambda p: numbers(p.flat_map(documents).shuffle(7)).batch(5),
    "shuffled batches": lambda p: numbers(p).batch(3).shuffle(3),
    "pack": lambda p: p.map(tokens).pack(8).batch(2),
    "pack whole": lambda p: p.map(tokens).pack(7, overflow="fit", buffer=4).batch(2),
    "shuffled rows": lambda p: p.flat_map(documents).map(tokens).pack(16, eos=0).shuffle(3).to_tuple("tokens"),
    "bucket by cost": lambda p: numbers(p).bucket(lambda s: 1 + s[0] % 3, budget=6),
    "bucket by key": lambda p: numbers(p).bucket(key=lambda s: s[0] % 4, size=3, buffer=6),
    "skip": lambda p: numbers(p.map(fragile, errors="skip")).batch(4),
    "replace": lambda p: numbers(p.map(fragile, errors="replace")).batch(4),
    "replace, then filter": lambda p: numbers(p.map(fragile, errors="replace").filter(lambda s: s["cls"] % 2)).batch(2),
}
