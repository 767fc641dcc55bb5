"""Devices, number formats, and what a run costs on them."""
