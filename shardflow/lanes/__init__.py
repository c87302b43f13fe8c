"""The data is dealt to lanes, and their items to the ranks, so that any world size gives the same run."""
