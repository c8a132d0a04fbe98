struct Model;
impl Model {
    fn capture_forward(&self, _: &Comm, _: &CudaStream) -> Result<cudarc::driver::CudaGraph> {
        given()
    }
}
let (comm, model, stream): (Comm, Model, Arc<CudaStream>) = given();
