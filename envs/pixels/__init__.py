"""CarRacing and Doom's Take Cover as World Models sees them: 64 x 64 RGB frames. Start at games.py."""
