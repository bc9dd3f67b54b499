"""Where the elements of an array lie: index sets, strided views, the public layouts, and distributions."""
