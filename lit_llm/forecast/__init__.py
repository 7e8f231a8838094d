"""A step's memory and time on a device that need not be here, from a trace on fake tensors."""
