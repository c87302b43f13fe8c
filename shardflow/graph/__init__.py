"""The description of a pipeline, and the contracts of its sources, stages and running nodes."""
