"""The `dflash` command."""

DEMO_FOLDER = "dflash-demo"
