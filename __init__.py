"""Train DFlash drafters for speculative decoding. The public functions are in `dflash_pipeline.api`."""
