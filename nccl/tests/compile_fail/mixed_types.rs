#![allow(unused)]

use nccl::{Buffer, Comm, Op};

fn call(comm: &Comm, send: &Buffer<f32>, recv: &mut Buffer<f64>) {
    comm.all_reduce(send, recv, Op::Sum);
}

fn main() {}
