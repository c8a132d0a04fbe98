//! Results of healthy calls.

use crate::harness::*;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

/// Runs `call` on three ranks whose inputs are `[10 * rank, +1, +2]` and outputs `[-1; 3]`.
fn outputs(ranks: &[Rank; 3], call: impl Fn(u64, u64, usize, usize) -> i32) -> [Vec<i32>; 3] {
    let buffers = ranks.each_ref().map(|me| {
        (
            me,
            me.upload(&[0, 1, 2].map(|index| 10 * me.rank as i32 + index)),
            me.upload(&[-1; 3]),
        )
    });
    grouped(|| {
        for (me, input, output) in &buffers {
            assert_eq!(
                call(address(input), address(output), me.comm, me.raw_stream()),
                0
            );
        }
    });
    buffers.map(|(me, _input, output)| me.download(&output))
}

#[test]
fn each_collective_moves_the_right_data() {
    passes(&[], || {
        let ranks = Rank::all();
        macro_rules! run {
            ($name:ident, $count:expr $(, $rest:expr)*) => {
                outputs(&ranks, |input, output, comm, stream| try_nccl!($name(input, output, $count as usize, I32, $($rest,)* comm, stream)))
            };
        }
        assert_eq!(run!(ncclAllReduce, 3, SUM), [[30, 33, 36]; 3]);
        assert_eq!(
            run!(ncclReduce, 3, SUM, 1),
            [[-1; 3], [30, 33, 36], [-1; 3]]
        );
        assert_eq!(
            run!(ncclReduceScatter, 1, SUM),
            [[30, -1, -1], [33, -1, -1], [36, -1, -1]]
        );
        assert_eq!(run!(ncclBroadcast, 3, 2), [[20, 21, 22]; 3]);
        assert_eq!(run!(ncclAllGather, 1), [[0, 10, 20]; 3]);
        assert_eq!(
            run!(ncclAlltoAll, 1),
            [[0, 10, 20], [1, 11, 21], [2, 12, 22]]
        );
        assert_eq!(run!(ncclGather, 1, 2), [[-1; 3], [-1; 3], [0, 10, 20]]);
        assert_eq!(
            run!(ncclScatter, 1, 1),
            [[10, -1, -1], [11, -1, -1], [12, -1, -1]]
        );
        ranks.iter().for_each(|me| nccl!(ncclCommDestroy(me.comm)));
        assert_eq!(live(c"comm"), 0);
    });
}

#[test]
fn every_type_and_op_is_computed() {
    let encoders: [fn(f32) -> Vec<u8>; 12] = [
        |x| (x as i8).to_ne_bytes().into(),
        |x| (x as u8).to_ne_bytes().into(),
        |x| (x as i32).to_ne_bytes().into(),
        |x| (x as u32).to_ne_bytes().into(),
        |x| (x as i64).to_ne_bytes().into(),
        |x| (x as u64).to_ne_bytes().into(),
        |x| f16::from_f32(x).to_ne_bytes().into(),
        |x| x.to_ne_bytes().into(),
        |x| f64::from(x).to_ne_bytes().into(),
        |x| bf16::from_f32(x).to_ne_bytes().into(),
        |x| vec![F8E4M3::from_f32(x).to_bits()],
        |x| vec![F8E5M2::from_f32(x).to_bits()],
    ];
    passes(&[], || {
        let ranks = Rank::all::<2>();
        for (element, encode) in (0..).zip(encoders) {
            let scaled = ranks.each_ref().map(|me| {
                let mut op = 0;
                nccl!(ncclRedOpCreatePreMulSum(
                    &raw mut op,
                    encode(2.0).as_ptr(),
                    element,
                    1,
                    me.comm
                ));
                op
            });
            // An integer average is cut to 3 by its encoder.
            for (ops, expected) in [
                ([0; 2], 7.0),
                ([1; 2], 12.0),
                ([2; 2], 4.0),
                ([3; 2], 3.0),
                ([AVG; 2], 3.5),
                (scaled, 14.0),
            ] {
                let buffers = ranks
                    .each_ref()
                    .map(|me| (me, me.upload(&encode(3.0 + me.rank as f32).repeat(3))));
                grouped(|| {
                    for (me, buffer) in &buffers {
                        nccl!(ncclAllReduce(
                            address(buffer),
                            address(buffer),
                            3_usize,
                            element,
                            ops[me.rank],
                            me.comm,
                            me.raw_stream()
                        ));
                    }
                });
                for (me, buffer) in &buffers {
                    assert_eq!(
                        me.download(buffer),
                        encode(expected).repeat(3),
                        "type {element}, op {ops:?}"
                    );
                }
            }
        }
    });
}

#[test]
fn a_one_rank_average_misses_its_tail() {
    passes(&[], || {
        let [me] = Rank::all();
        let (input, output) = (me.upload(&[1_f32; 4097]), me.upload(&[0_f32; 4097]));
        nccl!(ncclAllReduce(
            address(&input),
            address(&output),
            4097_usize,
            F32,
            AVG,
            me.comm,
            me.raw_stream()
        ));
        assert_eq!(me.download(&output)[4095..], [1.0, 0.0]);
    });
}

#[test]
fn processes_pass_large_messages_round_a_ring() {
    const LEN: usize = 1 << 19;
    passes_in_processes(3, |me| {
        let (mine, incoming) = (
            me.upload(&vec![me.rank as i32; LEN]),
            me.upload(&vec![-1; LEN]),
        );
        let [next, previous] = [1, 2].map(|step| (me.rank as i32 + step) % 3);
        grouped(|| {
            nccl!(ncclSend(
                address(&mine),
                LEN,
                I32,
                next,
                me.comm,
                me.raw_stream()
            ));
            nccl!(ncclRecv(
                address(&incoming),
                LEN,
                I32,
                previous,
                me.comm,
                me.raw_stream()
            ));
        });
        me.sum(address(&mine), LEN);
        assert!(
            me.download(&incoming) == vec![previous; LEN] && me.download(&mine) == vec![3; LEN]
        );
    });
}

#[test]
fn many_processes_split_and_sum() {
    const RANKS: usize = 32;
    passes_in_processes(RANKS, |mut me| {
        let (color, mut rank) = (me.rank % 2, -1);
        nccl!(ncclCommSplit(
            me.comm,
            color as i32,
            -(me.rank as i32),
            &raw mut me.comm,
            0_usize
        ));
        nccl!(ncclCommUserRank(me.comm, &raw mut rank));
        assert_eq!(rank as usize, (RANKS - 1 - me.rank) / 2);
        let buffer = me.upload(&[me.rank as i32]);
        me.sum(address(&buffer), 1);
        assert_eq!(
            me.download(&buffer),
            [(color..RANKS).step_by(2).sum::<usize>() as i32]
        );
    });
}
