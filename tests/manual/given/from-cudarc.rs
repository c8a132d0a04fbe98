let (comm, stream, next, previous): (Comm, Arc<CudaStream>, usize, usize) = given();
let (outgoing, mut incoming): (CudaSlice<f32>, CudaSlice<f32>) = given();
