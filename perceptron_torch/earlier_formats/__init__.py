"""What earlier releases stored, turned into today's state. Nothing else knows those formats."""
