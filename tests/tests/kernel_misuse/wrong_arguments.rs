use nccl::{Buffer, Window};
use nccl_tests::kernels::{gin, lsa};

fn wrong_scalar(kernel: &lsa::FillLate, data: &mut Buffer<f32>) {
    kernel.launch((1, 1), data, 1.0_f64);
}

fn wrong_element(kernel: &lsa::FillLate, data: &mut Buffer<u32>) {
    kernel.launch((1, 1), data, 1.0);
}

fn too_few(kernel: &lsa::Meet) {
    kernel.launch((1, 1));
}

fn too_many(kernel: &lsa::Meet) {
    kernel.launch((1, 1), true, 1);
}

fn shared_but_written(kernel: &gin::Flood, window: &Window<u32>) {
    kernel.launch((1, 1), window, window);
}

fn not_a_window(kernel: &gin::Blunder, data: &mut nccl::cudarc::driver::CudaSlice<u32>) {
    kernel.launch((1, 1), gin::Mistake::REQUESTED, data);
}

fn needs_unsafe(kernel: &gin::Start, send: &Window<u32>, recv: &mut Window<u32>) {
    let _ = kernel.launch((1, 1), send, recv);
}

fn main() {}
