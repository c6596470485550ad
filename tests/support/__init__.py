"""What test files share. They import this package, and never each other."""
