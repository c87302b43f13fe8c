"""Making a side set of a model's outputs."""
