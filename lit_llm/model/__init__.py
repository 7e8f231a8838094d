"""From batches to log-probs: loading, tree attention, scoring, and the check that these are exact."""
