"""What both stages use: the cache and its codecs, chat data, the target, devices and processes."""
