"""Readers of decoders that are transformers."""
