"""The subcommands of `fl-app`. Each imports what is slow inside its `command`, for a quick help."""
