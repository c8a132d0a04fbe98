#![allow(unused)]

use nccl::{Buffer, Comm, Op};

fn call(comm: &Comm) {
    let mut kept = None;
    nccl::group(|g| {
        kept = Some(g.on(comm));
        Ok(())
    });
}

fn main() {}
