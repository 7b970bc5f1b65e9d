"""What travels between agents at each step, and in which form."""
