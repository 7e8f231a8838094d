"""Post-train Hugging Face language models on PyTorch Lightning."""
