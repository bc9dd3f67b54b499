"""The file formats, one module each and listed in `registry`, and the arrays that their readers return."""
