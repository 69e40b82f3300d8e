"""What an extraction will take, before there is a cache or the target's weights."""
