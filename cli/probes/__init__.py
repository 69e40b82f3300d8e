"""What `dflash doctor` tries out. A probe never raises: whatever goes wrong is its finding."""
