"""The C and Fortran libraries: their sources, their build, and the Python that they call."""
