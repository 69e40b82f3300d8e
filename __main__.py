"""`python -m dflash_pipeline`, which is how torchrun starts the command."""

from .cli.main import main

if __name__ == "__main__":
    main()
