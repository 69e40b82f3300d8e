"""Stage one: plan a cache, run the target and fill it; regenerate answers."""
