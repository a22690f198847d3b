"""What is secret, and how a table is masked. Every stage that shows a value asks here."""
