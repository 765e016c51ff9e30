"""`jdsim selftest`: every measure, route and gradient against float64, on the default device."""
