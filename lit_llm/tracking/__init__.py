"""Sends a run to Trackio, Weights & Biases, SwanLab and a CSV file. `trackers.Trackers` is the entry point."""
