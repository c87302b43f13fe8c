"""Running a program: its chain of nodes, pools, bad samples, prefetching, the device and statistics."""
