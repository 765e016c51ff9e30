"""From the names of two published models and a folder or file of examples to their scores."""
