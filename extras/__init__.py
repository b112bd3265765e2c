"""What PlainRL adds to the papers, a folder per method. Nothing here imports a script: it is handed what it needs."""
