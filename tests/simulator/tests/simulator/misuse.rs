//! Mistakes that must end the process.

use crate::harness::*;

fn register(me: &Rank, address: u64, len: usize) {
    let mut handle = 0_usize;
    nccl!(ncclCommRegister(me.comm, address, len, &raw mut handle));
}

#[test]
fn freeing_a_buffer_under_a_waiting_kernel() {
    aborts_with("use after free", || {
        let [me, late] = Rank::all_connected();
        let address = me.allocate(4);
        me.sum(address, 1);
        nccl!(ncclMemFree(address));
        late.sum(late.allocate(4), 1);
        me.stream.synchronize().unwrap();
    });
}

#[test]
fn an_overrun() {
    aborts_with(
        "out of bounds: 20 bytes at offset 0 of an allocation of 16",
        || {
            let [me] = Rank::all();
            me.sum(address(&me.upload(&[0; 4])), 5);
        },
    );
}

#[test]
fn a_partial_overlap() {
    aborts_with("not in NCCL's in-place form", || {
        let [me] = Rank::all();
        let at = me.allocate(12);
        nccl!(ncclAllReduce(
            at,
            at + 4,
            2_usize,
            I32,
            SUM,
            me.comm,
            me.raw_stream()
        ));
    });
}

#[test]
fn another_devices_buffer() {
    aborts_with("wrong device", || {
        let [me, other] = Rank::all();
        me.sum(other.allocate(4), 1);
    });
}

#[test]
fn a_destroyed_comm() {
    aborts_with("which was destroyed", || {
        let [me] = Rank::all();
        nccl!(ncclCommDestroy(me.comm));
        me.async_error();
    });
}

#[test]
fn freeing_a_comm_with_a_thread_inside() {
    aborts_with("while another thread is inside", || {
        let [me, _other] = Rank::all();
        nccl!(ncclGroupStart());
        me.sum(me.allocate(4), 1);
        std::thread::spawn(move || nccl!(ncclCommAbort(me.comm)))
            .join()
            .unwrap();
    });
}

#[test]
fn freeing_registered_memory() {
    aborts_with("still registered", || {
        let [me] = Rank::all();
        let address = me.allocate(4);
        register(&me, address, 4);
        nccl!(ncclMemFree(address));
    });
}

#[test]
fn unequal_counts_on_registered_buffers() {
    aborts_with("ranks disagree on a registered buffer", || {
        let ranks = Rank::all_connected::<2>();
        for me in &ranks {
            let address = me.allocate(8);
            register(me, address, 8);
            me.sum(address, 1 + me.rank);
        }
        ranks[0].stream.synchronize().unwrap();
    });
}

#[test]
fn unequal_windows() {
    aborts_with("ranks disagree on a window's size", || {
        let mut windows = [0_usize; 2];
        let ranks = Rank::all::<2>();
        grouped(|| {
            for me in ranks {
                nccl!(ncclCommWindowRegister(
                    me.comm,
                    me.allocate(16),
                    8 + me.rank,
                    &raw mut windows[me.rank],
                    0
                ));
            }
        });
    });
}

#[test]
fn no_current_context() {
    aborts_with("no current context", || {
        let mut address = 0_u64;
        nccl!(ncclMemAlloc(&raw mut address, 4_usize));
    });
}
