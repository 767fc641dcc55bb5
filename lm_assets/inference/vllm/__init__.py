"""Samples from a running vLLM server. Only a job that names one imports this, since it needs `openai`."""
