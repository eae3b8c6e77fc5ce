"""Victim predictions, and distances between clean and adversarial images."""
