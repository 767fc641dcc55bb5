"""What training minimizes. `objective.py` has the interface."""
