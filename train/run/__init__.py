"""A run: its loop, and the checkpoints, metrics, report and drafter that it leaves in its folder."""
