"""Every named representation against every other, over devices and within a budget."""
