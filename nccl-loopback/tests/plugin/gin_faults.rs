use std::ptr::without_provenance_mut;

use nccl_loopback::GIN_PLUGIN as GIN;
use nccl_loopback::abi::Status;

use crate::calls::{NOWHERE, mesh, run, until};
use crate::gpu::{Buffer, ask};

#[test]
fn a_put_out_of_bounds_is_refused_at_once() {
    let ranks = mesh(1);
    let (rank, data) = (&ranks[0], Buffer::zeroed(64));
    let window = rank.window(&data);
    let refused = Err(Status::InvalidArgument);
    let unknown = (without_provenance_mut(0xdead_beef), 0);
    for bad in [
        (window, 57),
        (window, 65),
        (window, u64::MAX - 3),
        unknown,
        NOWHERE,
    ] {
        assert_eq!(rank.put(0, bad, (window, 0), 8), refused);
        assert_eq!(rank.put(0, (window, 0), bad, 8), refused);
    }
    assert_eq!(rank.put(0, (window, 8), (window, 8), usize::MAX), refused);
    assert_eq!(rank.put(1, (window, 0), (window, 0), 8), refused);
    assert_eq!(rank.signal(0, 8, None), refused);
    let last_bytes = rank.put(0, (window, 56), (window, 0), 8);
    assert_eq!(rank.flush(last_bytes), Status::Success);
}

#[test]
fn the_receiver_checks_against_its_own_smaller_window() {
    let ranks = mesh(2);
    let (large, small) = (Buffer::random(64, 1), Buffer::zeroed(32));
    let place = (ranks[0].window(&large), 0);
    ranks[1].window(&small);
    ranks[0].flush(ranks[0].put_signal(1, (place, place, 33), (0, None)));
    let status = until(|| Some(ranks[1].progress()).filter(|it| *it != Status::Success));
    assert_eq!(status, Status::InvalidArgument);
    assert_eq!((small.read(), ranks[1].signals.word(0)), (vec![0; 32], 0));
    assert_eq!(ranks[1].signal(0, 0, None), Err(Status::InvalidArgument));
    assert_eq!(
        until(|| ranks[0].signal(1, 0, None).err()),
        Status::RemoteError
    );
}

#[test]
fn nothing_is_written_after_deregistering_however_far_the_put_had_come() {
    let ranks = mesh(2);
    for sweeps in 0..20 {
        let (source, target) = (Buffer::random(5000, 2), Buffer::zeroed(5000));
        let place = (ranks[0].window(&source), 0);
        let window = ranks[1].window(&target);
        ranks[1].signals.write(0, &[0; 16]);
        ranks[0]
            .put_signal(1, (place, place, 5000), (0, None))
            .unwrap();
        let mut left = 0..sweeps;
        run(&ranks, || left.next().is_none());
        ranks[1].deregister(window);
        let landed = target.read() == source.read();
        target.write(0, &[0; 5000]);

        ranks[0].signal(1, 1, None).unwrap();
        run(&ranks, || ranks[1].signals.word(1) == 1);
        assert_eq!(target.read(), [0; 5000]);
        assert_eq!(ranks[1].signals.word(0), u64::from(landed));
        ranks[0].deregister(place.0);
    }
}

#[test]
fn a_stopped_peer_holds_up_neither_other_puts_nor_teardown() {
    let ranks = mesh(3);
    let data = Buffer::zeroed(32 << 20);
    let place = (ranks[0].window(&data), 0);
    let stuck = ranks[0].put(2, place, place, data.bytes).unwrap();
    ranks[0].signal(1, 0, None).unwrap();
    run(&ranks[..2], || ranks[1].signals.word(0) == 1);
    assert_eq!(ranks[0].test(stuck), None);
    ranks[0].deregister(place.0);
    assert_eq!(ranks[0].test(stuck), Some(Status::RemoteError));
    assert_eq!((GIN.close)(ranks[0].context), Status::Success);
}

#[test]
fn a_peer_that_goes_ends_the_flush_and_fails_the_next_put() {
    let mut ranks = mesh(2);
    let data = Buffer::zeroed(32 << 20);
    let place = (ranks[0].window(&data), 0);
    let request = ranks[0].put(1, place, place, data.bytes);
    ranks.pop();
    assert_eq!(ranks[0].flush(request), Status::RemoteError);
    assert_eq!(ranks[0].signal(1, 0, None), Err(Status::RemoteError));
    ranks[0].signal(0, 0, None).unwrap();
    run(&ranks, || ranks[0].signals.word(0) == 1);
}

#[test]
fn a_driver_error_ends_the_flush_and_fails_the_next_put() {
    let ranks = mesh(1);
    let data = Buffer::zeroed(64);
    let place = (ranks[0].window(&data), 0);
    ask("fake_break_copies");
    assert_eq!(
        ranks[0].flush(ranks[0].put(0, place, place, 64)),
        Status::CudaError
    );
    assert_eq!(ranks[0].signal(0, 0, None), Err(Status::CudaError));
    ranks[0].deregister(place.0);
}
