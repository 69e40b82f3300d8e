"""The drafter: its layers, a file for each architecture, its config, and drafters saved by anyone."""
