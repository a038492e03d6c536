"""Trains stock and patched models side by side, and checks that they learn the same."""
