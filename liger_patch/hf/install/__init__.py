"""Checking each replacement on a tiny model, and putting it onto the modules."""
