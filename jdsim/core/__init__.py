"""What a measure is, and the checks and compiled steps that every entry point is made of."""
