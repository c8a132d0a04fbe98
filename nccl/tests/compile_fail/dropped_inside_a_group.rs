#![allow(unused)]

use nccl::{Buffer, Comm, Op};

fn call(comm: &Comm) {
    nccl::group(|g| {
        let short_lived = comm.alloc::<f32>(1)?;
        g.on(comm).send(&short_lived, 0)
    });
}

fn main() {}
