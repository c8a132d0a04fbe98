#![allow(unused)]

use nccl::{Buffer, Comm, Op};

fn call(comm: &Comm, values: Vec<f32>) {
    comm.send(&values, 0);
}

fn main() {}
