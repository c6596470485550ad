"""The work behind each command, without its parsing and display. Modules that check options import no torch."""
