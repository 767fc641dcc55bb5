"""Attention over packed examples, and fused layers."""
