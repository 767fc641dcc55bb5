"""Turns the config of axolotl or LLaMA-Factory into a recipe."""
