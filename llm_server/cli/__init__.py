"""Commands. They parse and print; the logic is below them."""
