"""What a command reads from its arguments and writes to the terminal."""
