"""Where scripts run: on this device or on many, behind one queue. Knows nothing of git or agents."""
