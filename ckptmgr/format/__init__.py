"""The records of format 1, and the pure rules that check them."""
