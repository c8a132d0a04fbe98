//! Windows, teams and devcomms.

use crate::harness::*;

/// `ncclDevCommRequirements` as 64-bit words.
fn requirements(barriers: i32, signals: i32) -> [u64; 7] {
    [0, 0, (barriers as u64) << 32, 0, 0, 0, signals as u64]
}

#[test]
fn windows_are_written_when_the_group_ends() {
    passes(&[], || {
        let ranks = Rank::all::<2>().map(|me| (me.allocate(4096), me));
        let mut windows = [0_usize; 2];
        grouped(|| {
            for (address, me) in &ranks {
                nccl!(ncclCommWindowRegister(
                    me.comm,
                    *address,
                    4096_usize,
                    &raw mut windows[me.rank],
                    0
                ));
            }
            assert_eq!(windows, [0; 2]);
        });
        assert_eq!(live(c"window"), 2);
        for (address, me) in ranks {
            assert_eq!(
                try_nccl!(ncclTeamLsa(me.comm) -> [i32; 3]),
                [2, me.rank as i32, 1]
            );
            nccl!(ncclCommWindowDeregister(me.comm, windows[me.rank]));
            nccl!(ncclMemFree(address));
        }
        assert_eq!((live(c"window"), live(c"allocation")), (0, 0));
    });
}

#[test]
fn a_devcomm_has_what_was_asked_for() {
    passes(&[("NCCL_SIM_GIN", "1")], || {
        let ([me], mut devcomm) = (Rank::all(), [0_u64; 25]);
        nccl!(ncclDevCommCreate(
            me.comm,
            requirements(2, 3).as_ptr(),
            devcomm.as_mut_ptr()
        ));
        // LSA barriers, GIN contexts, and signals with those of the rail barriers.
        assert_eq!(
            (devcomm[15] >> 32, devcomm[17] as u8, devcomm[22] >> 32),
            (2, 4, 5)
        );
        nccl!(ncclDevCommDestroy(me.comm, devcomm.as_ptr()));
        assert_eq!(live(c"devcomm"), 0);
    });
}

#[test]
fn a_failed_request_for_gin_spoils_the_comm() {
    passes(&[], || {
        let ([me], mut devcomm, mut window) = (Rank::all(), [0_u64; 25], 0_usize);
        let mut create = || {
            try_nccl!(ncclDevCommCreate(
                me.comm,
                requirements(0, 1).as_ptr(),
                devcomm.as_mut_ptr()
            ))
        };
        assert_eq!([create(), create()], [5, 0]);
        assert_eq!(devcomm[17] as u8, 0);
        assert_ne!(
            try_nccl!(ncclCommWindowRegister(
                me.comm,
                me.allocate(8),
                8_usize,
                &raw mut window,
                0
            )),
            0
        );
    });
}
