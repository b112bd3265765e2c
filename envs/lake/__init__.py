"""Meta Frozen Lake: several attempts to cross one lake whose holes cannot be seen."""
