"""Scripts that show liger_patch at work."""
