"""`python -m plainrl`, for a checkout."""

from plainrl import main

main()
