"""What training changes, and keeping copies of it. Nothing here imports a framework."""
