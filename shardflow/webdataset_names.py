"""What to use in the place of each of webdataset's stages, for the error that its name gives."""

REPLACEMENTS = {
    "batched": "batch(n); partial=False is drop_last=True",
    "unbatched": "unbatch()",
    "listed": "batch(n, collate=list)",
    "unlisted": "unbatch()",
    "select": "filter(fn)",
    "with_epoch": "sf.Loader(pipe, steps_per_epoch=N), which counts batches for each rank, not for each worker",
    "with_length": "len(loader), which is exact; where the count depends on the data, set steps_per_epoch",
    "map_tuple": "map_dict(field=fn) before to_tuple, or map(fn) after it",
    "slice": "take(n), or loader.skip(n)",
    "rsample": "filter(lambda sample, rng: rng.random() < p, rng=True)",
    "rename_keys": "rename(new='old;other'), or map(fn) for patterns",
    "extract_keys": "to_tuple('a;b', ...), or map(fn) for patterns",
    "xdecode": "decode(field=fn)",
    "compose": "map, filter or flat_map, which can be saved and resumed where a generator cannot",
    "append": "map, filter or flat_map, which return a new pipeline",
    "mcached": "sf.shards(..., cache_dir=...), or sf.write to store preprocessed samples",
    "lmdb_cached": "sf.shards(..., cache_dir=...), or sf.write to store preprocessed samples",
    "log_keys": "map(fn), with sample['__key__']",
}
