"""What a run will take, before its caches exist."""
