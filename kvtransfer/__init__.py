"""Snapshots, and the one operation that moves them between places."""
