"""`python -m deploy`, as service files and `fl-deploy local` start it."""

from deploy.cli import main

main()
