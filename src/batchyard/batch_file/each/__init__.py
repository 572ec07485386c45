"""The rows that an entry makes jobs for: the forms of `each`, and the conditions on them."""
