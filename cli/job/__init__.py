"""`dflash run`: a whole job, with each stage in a process of its own."""
