"""A whole run: its folder, its checks, its Trainer and its results."""
