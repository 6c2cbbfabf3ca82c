"""Writing files and showing users' text safely."""
