"""Target descriptions, and the compilation of QNN modules for them."""
