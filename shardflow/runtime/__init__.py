"""Running a pipeline: read-ahead, pools, the ranks' agreement, the device copy and statistics."""
