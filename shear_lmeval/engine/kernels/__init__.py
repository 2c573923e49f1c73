"""Attention over the KV blocks, once for CPUs and once for CUDA. Both carry out the same `plan`."""
