"""Clients' data: loaders, partitions and batches."""
