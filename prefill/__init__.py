"""The prefill worker and its policy."""
