// Built twice, each time for one layout of the device API.
__global__ void nothing() {}
