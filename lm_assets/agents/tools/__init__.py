"""Runs the user's environments, functions and MCP servers, in processes of their own."""
