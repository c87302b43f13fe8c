"""How items are held on their way through a pipeline: in chunks, column by column."""
