"""Self-play: REINFORCE on the turns of games that a LoRA policy plays against itself and others."""
