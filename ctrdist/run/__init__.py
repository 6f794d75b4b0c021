"""What one worker does from start to end, and the run folder."""
