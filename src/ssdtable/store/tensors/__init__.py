"""Finds matrices in safetensors and npy files, for loading them and for reading them in place."""
