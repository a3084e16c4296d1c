"""A module's `.weight`: a tensor whose values stay in the store."""
