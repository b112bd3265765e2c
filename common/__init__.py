"""What most scripts share, and knows no algorithm. Only the modules that are named after a framework import it."""
