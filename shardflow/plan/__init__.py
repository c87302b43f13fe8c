"""The order of an epoch and its split over ranks. Pure arithmetic, no I/O."""
