"""What the commands need, and a host's user does not."""
