"""The user's own environments: finding one by its --env-id, and the one adapter for all that are Gymnasium's."""
