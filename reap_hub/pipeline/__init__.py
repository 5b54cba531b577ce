"""The pass over the layers."""
