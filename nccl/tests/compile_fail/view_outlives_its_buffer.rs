#![allow(unused)]

use nccl::{Buffer, Comm, Op};

fn call(comm: &Comm, buffer: Buffer<f32>) {
    let view = buffer.slice(..).unwrap();
    drop(buffer);
    comm.send(&view, 0);
}

fn main() {}
