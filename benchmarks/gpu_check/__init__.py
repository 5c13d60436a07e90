"""`make gpu-check`: what one GPU can show of tp, with no network and in eight minutes. docs/gpu.md describes it."""
