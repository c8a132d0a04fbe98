//! The agreement to go on with a grown comm.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nccl_host::{Cause, Channel, Error, Options};

use crate::support::{each, eventually, exercise, failure_in, world};

/// Rank `rank` of `grown` confirms. The first ranks are those of `old`.
fn confirm(old: &[Channel], grown: &[Channel], rank: usize) -> Result<(), Error> {
    grown[rank].confirm_growth(old.get(rank), &Options::default())
}

#[test]
fn all_ranks_go_on_and_the_old_comm_stays_usable() {
    let (old, grown) = (world(2), world(4));
    each(0..4, |rank| confirm(&old, &grown, rank).unwrap());
    each(old.iter().chain(&grown), exercise);
}

#[test]
fn a_lost_newcomer_is_named_and_leaves_the_old_comm_whole() {
    let (old, mut grown) = (world(2), world(4));
    grown.pop();
    for outcome in each(0..3, |rank| confirm(&old, &grown, rank)) {
        assert_eq!(failure_in(outcome).ranks(), [3]);
    }
    each(&old, exercise);
}

#[test]
fn newcomers_make_no_second_majority_when_the_old_ranks_part() {
    let (old, grown, has_moved) = (world(3), world(7), AtomicBool::new(false));
    let moves = each(0..7, |rank| {
        if let 1 | 2 = rank {
            // It confirms early, and its own confirmation then gets no answer, as after a death.
            grown[rank].all_gather("grow", &[]).unwrap();
            old[rank].fail(Cause::Revoked);
            eventually(|| has_moved.load(Relaxed).then_some(()));
        }
        let moves = confirm(&old, &grown, rank).is_ok();
        has_moved.fetch_or(rank == 0, Relaxed);
        moves
    });
    assert_eq!(moves, [true, false, false, false, false, false, false]);

    let keep = |channels: Vec<Channel>, ranks: &[usize]| -> Vec<Channel> {
        let is_kept = |channel: &Channel| ranks.contains(&channel.rank());
        channels.into_iter().filter(is_kept).collect()
    };
    let sides = [keep(grown, &[0]), keep(old, &[1, 2])];
    let goes_on = each(sides.iter().flatten(), |side| {
        side.recover(&Options::default()).is_ok()
    });
    assert_eq!(goes_on, [false, true, true]);
}
