"""What tests share: tiny targets, chat data, ways to run the commands, and ways to compare their results."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PEERS = ROOT / "build" / "peers"
