"""Field bytes to values and back."""
