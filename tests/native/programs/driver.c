/* Answers the two questions that libdistgemm.so puts to the CUDA driver: all memory is GPU 3's, as is the thread. */
int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, unsigned long long pointer) {
    for (unsigned i = 0; i < count; i++) *(int *)values[i] = attributes[i] == 2 ? 2 : attributes[i] == 9 ? 3 : -1;
    return !pointer;
}

int cuCtxGetDevice(int *device) {
    *device = 3;
    return 0;
}
