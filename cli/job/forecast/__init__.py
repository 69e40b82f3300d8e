"""`dflash run --dry-run`: what a job will take, and what would make it fit."""
