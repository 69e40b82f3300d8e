"""`dflash eval`: what drafters gain in real speculative decoding."""
