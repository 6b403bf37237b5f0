"""What a user can ask for. Each procedure turns its request into steps, and says whether it holds."""
