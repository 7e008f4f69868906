"""The decode worker and its policy."""
