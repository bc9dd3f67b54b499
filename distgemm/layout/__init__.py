"""Where an array's elements lie: index sets, strided views, the public layouts, and the distributions that they give."""
