"""What happens around the steps: checkpoints, throughput and the terminal."""
