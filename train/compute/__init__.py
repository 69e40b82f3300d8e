"""What a device computes for a pack and a step: attention, head, loss and optimizer."""
