#![allow(unused)]

use nccl::{Buffer, Comm, Op};

struct Liar;

impl nccl::Source for Liar {
    type Element = f32;
}

fn main() {}
