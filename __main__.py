"""`python -m dflash_pipeline`, which is how torchrun starts the command."""

from dflash_pipeline.cli.main import main

if __name__ == "__main__":
    main()
