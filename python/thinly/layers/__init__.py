"""The sparse layers."""
