"""Checkpoints: their format, their files, and whether a run may resume from one."""
