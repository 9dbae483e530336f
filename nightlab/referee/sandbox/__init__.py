"""What a run or an agent may touch, and the system's means of holding it to that."""
