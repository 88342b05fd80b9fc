"""The two papers' experiments, on the public interface."""
