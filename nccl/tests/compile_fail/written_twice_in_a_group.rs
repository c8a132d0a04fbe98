#![allow(unused)]

use nccl::{Buffer, Comm, Op};

fn call(comm: &Comm, mut buffer: Buffer<f32>) {
    nccl::group(|g| {
        g.on(comm).recv(&mut buffer, 0)?;
        g.on(comm).recv(&mut buffer, 1)
    });
}

fn main() {}
