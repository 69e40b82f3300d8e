"""`dflash regenerate`: the target's own answers to the user's conversations."""
