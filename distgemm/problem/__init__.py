"""What is to be computed: types, precision, options, descriptors, and the problem that the ranks' calls describe."""
