"""All that differs between CUDA and the CPU, and every patch to a dependency.

The trainer and the sampler import it; it imports neither.
"""
