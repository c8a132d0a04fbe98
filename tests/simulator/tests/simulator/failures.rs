//! Lost peers, hangs, and the ways out of them.

use crate::harness::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

/// Starts `blocked`, checks that it blocks, and frees it with a deferred abort.
fn free_by_abort(comm: impl Fn() -> usize, blocked: impl FnOnce() + Send) {
    thread::scope(|scope| {
        let thread = scope.spawn(blocked);
        while comm() == 0 {
            pause();
        }
        pause();
        assert!(!thread.is_finished());
        grouped(|| {
            nccl!(ncclCommAbort(comm()));
            thread.join().unwrap();
        });
    });
}

#[test]
fn abort_frees_a_blocked_init() {
    passes(&[], || {
        let handle = AtomicUsize::new(0);
        let init = || {
            let _context = stream_on(0);
            assert_ne!(
                try_nccl!(ncclCommInitRankConfig(
                    handle.as_ptr(),
                    2,
                    unique_id(),
                    0,
                    0_usize
                )),
                0
            );
        };
        free_by_abort(|| handle.load(SeqCst), init);
        assert_eq!(live(c"comm"), 0);
    });
}

#[test]
fn abort_frees_a_blocked_split_or_connect() {
    passes(&[], || {
        let [splitter, sender, reducer] = Rank::all();
        let split = || {
            let mut child = 0_usize;
            assert_ne!(
                try_nccl!(ncclCommSplit(splitter.comm, 0, 0, &raw mut child, 0_usize)),
                0
            );
            nccl!(ncclCommAbort(child));
        };
        free_by_abort(|| splitter.comm, split);
        let (at, stream) = (sender.allocate(4), sender.raw_stream());
        free_by_abort(
            || sender.comm,
            || {
                assert_ne!(
                    try_nccl!(ncclSend(at, 1_usize, I32, 2, sender.comm, stream)),
                    0
                )
            },
        );
        let (at, stream) = (reducer.allocate(4), reducer.raw_stream());
        free_by_abort(
            || reducer.comm,
            || {
                assert_ne!(
                    try_nccl!(ncclBcast(at, 1_usize, I32, 0, reducer.comm, stream)),
                    0
                )
            },
        );
        assert_eq!(live(c"comm"), 0);
    });
}

#[test]
fn abort_frees_a_full_launch_queue_and_leaves_junk() {
    passes(&[], || {
        let [me, _stalled] = Rank::all_connected();
        let buffer = me.upload(&[1]);
        let at = address(&buffer);
        free_by_abort(|| me.comm, || (0..1100).for_each(|_| me.sum(at, 1)));
        assert_eq!(me.download(&buffer), [JUNK]);
    });
}

#[test]
fn survivors_of_a_stall_revoke_and_shrink() {
    passes(&[], || {
        let [_stalled, survivors @ ..] = Rank::all_connected::<3>();
        let recover = |mut me: Rank| {
            let buffer = me.upload(&[1]);
            me.sum(address(&buffer), 1);
            nccl!(ncclCommRevoke(me.comm, 0));
            assert_eq!((me.download(&buffer), me.async_error()), (vec![JUNK], 0));
            nccl!(ncclCommShrink(
                me.comm,
                [0].as_mut_ptr(),
                1,
                &raw mut me.comm,
                0_usize,
                0
            ));
            let buffer = me.upload(&[1]);
            me.sum(address(&buffer), 1);
            assert_eq!(me.download(&buffer), [2]);
        };
        for thread in survivors.map(|me| thread::spawn(move || recover(me))) {
            thread.join().unwrap();
        }
    });
}

#[test]
fn a_dead_peer_is_an_async_error_and_a_stuck_stream() {
    passes_in_processes(3, |me| {
        let buffer = me.upload(&[1]);
        me.sum(address(&buffer), 1);
        assert_eq!(me.download(&buffer), [3]);
        if me.rank == 2 {
            return;
        }
        me.sum(address(&buffer), 1);
        while me.async_error() != REMOTE_ERROR {
            pause();
        }
        assert!(!me.stream.record_event(None).unwrap().is_complete());
        let mut child = 0_usize;
        assert_eq!(
            try_nccl!(ncclCommShrink(
                me.comm,
                [2].as_mut_ptr(),
                1,
                &raw mut child,
                0_usize,
                1
            )),
            REMOTE_ERROR
        );
        assert_eq!(
            (try_nccl!(ncclCommDestroy(me.comm)), live(c"comm")),
            (REMOTE_ERROR, 1)
        );
        nccl!(ncclGroupEnd());
        nccl!(ncclCommAbort(me.comm));
        assert_eq!((me.download(&buffer), live(c"comm")), (vec![JUNK], 0));
    });
}

#[test]
fn unequal_counts_give_junk_and_no_error() {
    passes(&[], || {
        let ranks = Rank::all_connected::<2>().map(|me| (me.upload(&[1, 1]), me));
        ranks
            .iter()
            .for_each(|(buffer, me)| me.sum(address(buffer), 1 + me.rank));
        assert_eq!(
            ranks.map(|(buffer, me)| (me.download(&buffer)[0], me.async_error())),
            [(JUNK, 0); 2]
        );
    });
}

#[test]
fn two_ranks_may_not_share_a_gpu() {
    passes(&[], || {
        let (_context, id, mut comms) = (stream_on(0), unique_id(), [0_usize; 2]);
        nccl!(ncclGroupStart());
        for (rank, comm) in (0..).zip(&mut comms) {
            nccl!(ncclCommInitRank(&raw mut *comm, 2, id, rank));
        }
        assert_eq!(try_nccl!(ncclGroupEnd()), 5);
    });
}
