"""What a process needs to work on one device, alone or among others."""
