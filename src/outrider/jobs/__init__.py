"""What the commands do, apart from parsing and display. What they need to check their options imports no torch."""
