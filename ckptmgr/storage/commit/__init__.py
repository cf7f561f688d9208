"""The commit: claims, numbers and removals."""
