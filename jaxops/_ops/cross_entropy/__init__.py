"""Cross-entropy, from logits or from probabilities."""
