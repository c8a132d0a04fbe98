#![allow(unused)]

use nccl::{Buffer, Comm, Op};

fn call(comm: &Comm, mut buffer: Buffer<f32>) {
    let stream = comm.stream();
    let argument = buffer.arg(&stream);
    comm.recv(&mut buffer, 0);
}

fn main() {}
