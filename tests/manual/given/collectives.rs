let (comm, context, side_stream): (Comm, Arc<CudaContext>, Arc<CudaStream>) = given();
let (outgoing, mut incoming): (Buffer<f32>, Buffer<f32>) = given();
let (next, previous): (usize, usize) = given();
