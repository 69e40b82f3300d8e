"""Where files live: a folder or a bucket behind one protocol, and writes that survive a crash."""
