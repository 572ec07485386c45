"""What the names in a batch file stand for: modules, params, columns and the text they fill."""
