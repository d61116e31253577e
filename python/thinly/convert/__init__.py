"""Converting and describing whole models."""
