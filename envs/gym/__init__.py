"""The user's own environments: finding one by its --env-id, and bringing any Gymnasium environment to one format."""
