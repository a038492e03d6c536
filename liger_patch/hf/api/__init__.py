"""What users call: `patch`, the one-liners, the auto class and `report`."""
