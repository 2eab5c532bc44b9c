"""What the wrapper and the training step share: connecting ranks, agreeing and planning."""
