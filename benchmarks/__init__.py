"""Commands that measure what the docs report. README.md lists them."""
