"""Communication between ranks: agreement, deadlines, and the MPI and NCCL transports."""
