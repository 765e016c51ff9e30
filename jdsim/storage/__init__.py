"""Files: activations, labelled scores, and the store that lets a sweep resume."""
