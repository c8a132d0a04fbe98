//! Comparing calls: every difference is named, and no healthy job raises an alarm.

use std::thread::sleep;

use nccl_host::{Call, CallKind, Cause, Channel, Memory, Place};

use crate::support::*;

/// The two calls that are named when two ranks record these.
fn disagreement(calls: [&[Call]; 2]) -> [String; 2] {
    let channels = world(2);
    for (mut recorder, calls) in recorders(&channels).into_iter().zip(calls) {
        calls.iter().for_each(|call| recorder.record(call));
    }
    assert_eq!(failure(&channels[1]).ranks(), [0, 1]);
    match &failure(&channels[0]).cause {
        Cause::Disagreement { first, second } => [first.call.clone(), second.call.clone()],
        other => panic!("{other:?}"),
    }
}

fn placed(call: Call, place: Place) -> Call {
    Call {
        memory: Memory {
            send: place,
            recv: place,
        },
        ..call
    }
}

#[test]
fn every_difference_shows_both_calls_though_nobody_waits() {
    let base = all_reduce(4);
    let broadcast = |peer| Call {
        kind: CallKind::Broadcast,
        op: u8::MAX,
        peer,
        ..base
    };
    let window = |id, offset| placed(base, Place::Window { id, offset });
    let pairs = [
        [base, all_reduce(5)],
        [base, Call { dtype: 9, ..base }],
        [base, Call { op: 5, ..base }],
        [
            base,
            Call {
                kind: CallKind::ReduceScatter,
                ..base
            },
        ],
        [broadcast(0), broadcast(1)],
        [base, placed(base, Place::Registered)],
        [window(0, 0), window(1, 0)],
        [window(0, 0), window(0, 64)],
        [send(4, 1), recv(5, 0)],
        [placed(send(4, 1), Place::Registered), recv(4, 0)],
        [base, send(4, 0)],
        [recv(4, 1), base],
    ];
    each(pairs, |[a, b]| {
        assert_ne!(a.to_string(), b.to_string());
        assert_eq!(
            disagreement([&[base, a], &[base, b]]),
            [a.to_string(), b.to_string()]
        );
    });
}

#[test]
fn the_first_difference_is_found_deep_in_a_burst() {
    let calls: Vec<_> = (0..20_000).map(all_reduce).collect();
    let mut others = calls.clone();
    others.swap(12_345, 12_346);
    let named = disagreement([&calls, &others]);
    assert_eq!(
        named,
        [calls[12_345].to_string(), others[12_345].to_string()]
    );
}

#[test]
fn a_transfer_on_the_wrong_side_of_a_collective_is_named() {
    let named = disagreement([&[all_reduce(1), recv(1, 1)], &[send(1, 0), all_reduce(1)]]);
    assert!(named[0].ends_with("after collective 1"), "{named:?}");
    assert!(
        named[1].ends_with("before the first collective"),
        "{named:?}"
    );
}

#[test]
fn a_collective_against_an_all_gather_is_named() {
    let channels = world(2);
    channels[0].recorder().record(&all_reduce(1));
    let text = failure_in(channels[1].all_gather("split", &[])).to_string();
    assert!(
        text.contains("rank 0 called all_reduce") && text.contains("1 called split"),
        "{text}"
    );
}

#[test]
fn no_rank_of_a_tree_confirms_what_one_leaf_disputes() {
    each(&world(20), |channel| {
        let mut recorder = channel.recorder();
        recorder.record(&all_reduce(if channel.rank() == 19 { 2 } else { 1 }));
        assert_eq!(wait(channel, &recorder).unwrap_err().ranks(), [1, 19]);
    });
}

#[test]
fn a_mark_is_confirmed_only_when_the_last_rank_gets_there() {
    for size in SIZES {
        let channels = world(size);
        let mut recorders = recorders(&channels);
        let mut last = recorders.pop().unwrap();
        recorders
            .iter_mut()
            .for_each(|recorder| recorder.record(&all_reduce(1)));
        let mark = recorders[2].mark();
        recorders[2].record(&all_reduce(2));
        channels[2].request(&mark);
        sleep(QUIET);
        assert!(!channels[2].confirmed(&mark));
        last.record(&all_reduce(1));
        eventually(|| channels[2].confirmed(&mark).then_some(()));
        assert!(!channels[2].confirmed(&recorders[2].mark()));
    }
}

#[test]
fn harmless_differences_are_no_disagreement() {
    each(world(2), |channel| {
        let (me, other) = (channel.rank(), 1 - channel.rank());
        let mut recorder = channel.recorder();
        let place = Place::Window {
            id: me as u32,
            offset: 0,
        };
        let mut group = [all_reduce(1), placed(send(1, other), place), recv(1, other)];
        group[1..].rotate_left(me);
        group
            .iter()
            .chain(&[send(2, me), recv(2, me)])
            .for_each(|call| recorder.record(call));
        recorder.record(&Call {
            kind: CallKind::Kernel,
            ..all_reduce(me as u64)
        });
        recorder.record(&Call {
            peer: me as u32,
            ..all_reduce(1)
        });
        // A transfer may span an all-gather, which does not wait for the GPU.
        if me == 0 {
            recorder.record(&send(3, 1));
        }
        channel.all_gather("window", &[]).unwrap();
        if me == 1 {
            recorder.record(&recv(3, 0));
        }
        wait(&channel, &recorder).unwrap();
    });
}

#[test]
fn a_peer_out_of_range_fails_the_comm() {
    let channel = world(1).remove(0);
    channel.recorder().record(&send(1, 1));
    assert!(
        failure(&channel)
            .to_string()
            .contains("is outside the 1 ranks")
    );
}

#[test]
fn a_rank_far_ahead_is_held_back_and_not_blamed() {
    each(world(2), |channel| {
        let mut recorder = channel.recorder();
        sleep(QUIET * channel.rank() as u32);
        (0..400_000).for_each(|count| recorder.record(&all_reduce(count)));
        wait(&channel, &recorder).unwrap();
    });
}

/// Every rank takes its part of one random program, at its own pace.
fn run_program(channel: &Channel, seed: u64) {
    let (me, size) = (channel.rank(), channel.size());
    let (mut program, mut pace) = [seed, seed + 1 + me as u64]
        .map(fastrand::Rng::with_seed)
        .into();
    let mut recorder = channel.recorder();
    for _ in 0..300 {
        let (count, from, to) = (
            program.u64(..9),
            program.usize(..size),
            program.usize(..size),
        );
        match program.u8(..40) {
            0 => drop(channel.all_gather("step", &[]).unwrap()),
            1..10 => recorder.record(&all_reduce(count)),
            _ => {
                let sides = [(from, send(count, to)), (to, recv(count, from))];
                sides
                    .iter()
                    .filter(|side| side.0 == me)
                    .for_each(|side| recorder.record(&side.1));
            }
        }
        match pace.u8(..100) {
            0 => sleep(QUIET / 8),
            1..10 => wait(channel, &recorder).unwrap(),
            _ => {}
        }
    }
    wait(channel, &recorder).unwrap();
}

#[test]
fn random_healthy_programs_raise_no_alarm() {
    for (seed, size) in [(1, 1), (2, 2), (3, 3), (4, 8), (5, 20)] {
        each(world(size), |channel| run_program(&channel, seed * 100));
    }
}
