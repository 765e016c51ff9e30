"""How far a score can be trusted: diagnostics, intervals, tests and the paper's protocols."""
