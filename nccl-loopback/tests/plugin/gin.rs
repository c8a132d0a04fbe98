use nccl_loopback::abi::{HOST_MEMORY, Status};

use crate::calls::{Rank, mesh, run, until};
use crate::gpu::{Buffer, ask};

#[test]
fn a_signal_follows_its_whole_payload_at_every_size() {
    let small = [0, 1, 2, 3, 4, 8, 9, 4097, 32_767, 32_768];
    for bytes in small.into_iter().chain([1 << 20, (64 << 20) + 5]) {
        let ranks = mesh(2);
        let (source, target) = (Buffer::random(bytes + 3, 1), Buffer::zeroed(bytes + 2));
        let [(from, to), _] =
            [0, 1].map(|it| (ranks[it].window(&source), ranks[it].window(&target)));
        let expected = [&[0], &source.read()[3..], &[0]].concat();
        let request = ranks[0].put_signal(1, ((to, 1), (from, 3), bytes), (0, None));
        let mut reused = false;
        run(&ranks, || {
            if !reused && ranks[0].test(request.unwrap()) == Some(Status::Success) {
                source.write(0, &vec![0xff; source.bytes]);
                reused = true;
            }
            ranks[1].signals.word(0) == 1
        });
        assert!(reused && target.read() == expected, "{bytes} bytes");
    }
}

#[test]
fn every_rank_reaches_every_rank_on_four_contexts() {
    const SHARE: usize = 300_001;
    for size in [1, 2, 3, 8] {
        let contexts = [(); 4].map(|()| mesh(size));
        let sources: Vec<_> = (0..size as u64)
            .map(|it| Buffer::random(4 * SHARE, it))
            .collect();
        let targets: Vec<_> = (0..size)
            .map(|_| Buffer::zeroed(size * 4 * SHARE))
            .collect();
        for (context, ranks) in contexts.iter().enumerate() {
            for (me, rank) in ranks.iter().enumerate() {
                let from = (rank.window(&sources[me]), (context * SHARE) as u64);
                let to = (
                    rank.window(&targets[me]),
                    ((me * 4 + context) * SHARE) as u64,
                );
                for peer in 0..size {
                    rank.put(peer, to, from, SHARE).unwrap();
                    rank.signal(peer, 2, None).unwrap();
                }
            }
        }
        for ranks in &contexts {
            run(ranks, || {
                ranks.iter().all(|it| it.signals.word(2) == size as u64)
            });
        }
        let all = sources
            .iter()
            .map(Buffer::read)
            .collect::<Vec<_>>()
            .concat();
        assert!(targets.iter().all(|target| target.read() == all));
    }
}

#[test]
fn signals_add_to_the_value_in_device_memory() {
    let ranks = mesh(2);
    for (stored, addend, sum) in [
        (40, None, 41),
        (0, Some(1 << 40), 1 << 40),
        (u64::MAX, Some(3), 2),
    ] {
        ranks[1].signals.write(8, &stored.to_ne_bytes());
        ranks[0].signal(1, 1, addend).unwrap();
        run(&ranks, || ranks[1].signals.word(1) != stored);
        assert_eq!(ranks[1].signals.word(1), sum);
    }
}

#[test]
fn interleaved_signals_change_in_the_order_sent() {
    let ranks = mesh(2);
    let mut random = fastrand::Rng::with_seed(4);
    let mut states = vec![[0; 3]];
    for _ in 0..2000 {
        let (index, addend) = (random.usize(..3), random.u64(1..100));
        ranks[0].signal(1, index as u64, Some(addend)).unwrap();
        let mut next = states[states.len() - 1];
        next[index] += addend;
        states.push(next);
    }
    let mut to_come = &states[..];
    run(&ranks, || {
        let seen = [0, 1, 2].map(|index| ranks[1].signals.word(index));
        let position = to_come.iter().position(|state| *state == seen);
        to_come = &to_come[position.expect("a state that the sender passed through")..];
        to_come.len() == 1
    });
}

#[test]
fn small_puts_share_their_waits_for_the_gpu() {
    const PUTS: usize = 256;
    const BYTES: usize = 3001;
    let ranks = mesh(1);
    let (source, target) = (
        Buffer::random(PUTS * BYTES, 5),
        Buffer::zeroed(PUTS * BYTES),
    );
    let (from, to) = (ranks[0].window(&source), ranks[0].window(&target));
    for offset in (0..source.bytes as u64).step_by(BYTES) {
        let put = ((to, offset), (from, offset), BYTES);
        ranks[0].put_signal(0, put, (0, None)).unwrap();
    }
    run(&ranks, || ranks[0].signals.word(0) == PUTS as u64);
    assert!(target.read() == source.read());
    assert!(ask("fake_waits") < 32);
}

#[test]
fn host_memory_works_as_source_and_target() {
    let ranks = mesh(1);
    let rank = &ranks[0];
    let (host, device) = (Buffer::random(100, 6), Buffer::zeroed(100));
    let (inline, window) = (rank.register(&host, HOST_MEMORY), rank.window(&device));
    let expected = host.read();
    rank.put(0, (window, 0), (inline, 0), 8).unwrap();
    host.write(0, &[0; 8]);
    let rest = ((window, 8), (inline, 8), 92);
    rank.put_signal(0, rest, (0, None)).unwrap();
    run(&ranks, || rank.signals.word(0) == 1);
    assert_eq!(device.read(), expected);

    let back = ((inline, 0), (window, 0), 100);
    rank.put_signal(0, back, (0, None)).unwrap();
    run(&ranks, || rank.signals.word(0) == 2);
    assert_eq!(host.read(), expected);
}

#[test]
fn a_put_waits_for_a_rank_that_has_not_registered_yet() {
    let ranks = mesh(2);
    let (source, target) = (Buffer::random(64, 7), Buffer::zeroed(64));
    let place = (ranks[0].window(&source), 0);
    ranks[0]
        .put_signal(1, (place, place, 64), (0, None))
        .unwrap();
    let mut sweeps = 0..100;
    run(&ranks, || sweeps.next().is_none());
    assert_eq!(ranks[1].signals.word(0), 0);
    ranks[1].window(&target);
    run(&ranks, || ranks[1].signals.word(0) == 1);
    assert_eq!(target.read(), source.read());
}

#[test]
fn puts_that_were_never_flushed_survive_an_orderly_teardown() {
    let [sender, receiver]: [Rank; 2] = mesh(2).try_into().ok().unwrap();
    let (source, target) = (Buffer::random(20_000, 8), Buffer::zeroed(20_000));
    let place = (sender.window(&source), 0);
    receiver.window(&target);
    sender
        .put_signal(1, (place, place, 20_000), (0, None))
        .unwrap();
    sender.deregister(place.0);
    drop(sender);
    until(|| {
        assert_eq!(receiver.progress(), Status::Success);
        (receiver.signals.word(0) == 1).then_some(())
    });
    assert_eq!(target.read(), source.read());
}
