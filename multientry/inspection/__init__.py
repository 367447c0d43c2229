"""What `multientry inspect` finds in a file, and how it shows it."""
