"""What a real federation does to a round: participation, compression and noise."""
