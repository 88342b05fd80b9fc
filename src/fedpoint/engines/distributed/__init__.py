"""Engines on torch.distributed: `LocalOptimizer`, and a simulation spread over processes."""
