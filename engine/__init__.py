"""All that touches vLLM's private parts."""
