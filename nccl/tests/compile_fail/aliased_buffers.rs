#![allow(unused)]

use nccl::{Buffer, Comm, Op};

fn call(comm: &Comm, buffer: &mut Buffer<f32>) {
    comm.all_reduce(&*buffer, buffer, Op::Sum);
}

fn main() {}
