"""The base LightningModule, and the parts that it holds."""
