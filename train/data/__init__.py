"""A cache's samples on their way to a device: shard → pack → blocks. No compiled code runs here."""
