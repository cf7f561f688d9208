"""What a run holds, as its store tells it. Nothing here writes."""
