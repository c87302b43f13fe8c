"""Where items come from: indexed shards, streamed shards, a dataset, or a mix of other pipelines."""
