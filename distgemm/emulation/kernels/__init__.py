"""The guard's sums, the residues and their reconstruction. The CPU and the GPU must give the same bits."""
