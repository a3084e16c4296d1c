"""Hot rows on the compute device."""
