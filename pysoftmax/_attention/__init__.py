"""Attention, on arrays and on a KV cache."""
