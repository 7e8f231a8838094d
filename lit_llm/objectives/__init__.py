"""Losses as functions of log-probs, and the LightningModules that train on them."""
