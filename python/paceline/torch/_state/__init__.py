"""torch's `TrainingState`, in training_state.py, and the parts that it is made of."""
