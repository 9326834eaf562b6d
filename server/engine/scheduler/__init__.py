"""What each step computes: order, admission and preemption. It imports no torch."""
