//! All-gathers, split children and shrunken comms.

use std::thread::sleep;

use nccl_host::{Cause, Channel, Error, Options};

use crate::support::*;

/// Splits a comm into the ranks that have the same `colour`.
pub fn split(parent: &Channel, name: &str, colour: usize) -> Channel {
    let colours = parent.all_gather("split", &[colour as u8]).unwrap();
    let ranks: Vec<_> = (0..parent.size())
        .filter(|&r| colours[r] == [colour as u8])
        .collect();
    parent.subset(&ranks, &named(name)).unwrap()
}

#[test]
fn all_gathers_carry_parts_of_any_length() {
    for size in [1, 2, 17, 40] {
        let part = |rank: usize, round: usize| vec![rank as u8; rank * round * 97 % 1000];
        each(world(size), |channel| {
            for round in 0..5 {
                let all = channel
                    .all_gather("round", &part(channel.rank(), round))
                    .unwrap();
                assert_eq!(
                    all,
                    (0..size).map(|rank| part(rank, round)).collect::<Vec<_>>()
                );
            }
        });
    }
    each(world(2), |channel| {
        let too_large = channel.all_gather("large", &vec![0; 33 << 20]);
        assert!(matches!(too_large, Err(Error::TooLarge { .. })));
        let large = vec![7; 3 << 20];
        assert!(channel.all_gather("large", &large).unwrap() == [&*large, &*large]);
    });
}

#[test]
fn all_gathers_for_different_purposes_disagree() {
    each(&world(3), |channel| {
        let what = if channel.rank() == 1 {
            "window"
        } else {
            "split"
        };
        let text = failure_in(channel.all_gather(what, &[])).to_string();
        assert!(
            text.contains("rank 1 called window at") && text.contains("split at"),
            "{text}"
        );
    });
}

#[test]
fn an_all_gather_names_who_is_missing() {
    let channels = Channel::in_process(4, &limited(500)).unwrap();
    for failure in each([&channels[1], &channels[3]], |c| {
        failure_in(c.all_gather("split", &[]))
    }) {
        assert!(matches!(failure.cause, Cause::TimedOut { .. }), "{failure}");
        assert_eq!(failure.ranks(), [0, 2]);
    }
}

#[test]
fn children_are_renumbered_and_outlive_their_parent() {
    each(world(6), |parent| {
        let rank = parent.rank();
        let [first, second] = [(); 2].map(|()| split(&parent, "half", rank % 2));
        drop(parent);
        assert_eq!(
            (first.rank(), first.size(), first.name()),
            (rank / 2, 3, "half")
        );
        assert_eq!(first.job_rank(2), 4 + rank % 2);
        exercise(&second);
        exercise(&split(&first, "alone", rank));
        exercise(&first);
    });
}

#[test]
fn bad_lists_of_ranks_are_refused() {
    let channels = world(3);
    for ranks in [&[][..], &[1, 2], &[0, 0], &[0, 3]] {
        assert!(matches!(
            channels[0].subset(ranks, &named("")),
            Err(Error::BadRank(_))
        ));
        assert!(matches!(
            channels[0].survivors(ranks, &named("")),
            Err(Error::BadRank(_))
        ));
    }
    each(&channels, exercise);
}

#[test]
fn an_abort_fails_one_comm_and_an_error_the_family() {
    for size in [4, 40] {
        let parents = world(size);
        let children = each(&parents, |parent| split(parent, "half", parent.rank() % 2));
        children[2].fail(Cause::Aborted);
        for child in children.iter().step_by(2) {
            assert_eq!(
                (&failure(child).cause, failure(child).ranks()),
                (&Cause::Aborted, vec![1])
            );
        }
        // What NCCL says of an aborted comm is no news.
        assert_eq!(
            children[0].fail(Cause::Library("aborted".into())).cause,
            Cause::Aborted
        );
        each(&parents, exercise);
        assert!(children[1].failure().is_none());

        parents[3].fail(Cause::Library("out of memory".into()));
        parents
            .iter()
            .for_each(|parent| assert_eq!(failure(parent).ranks(), [3]));
        let seen = failure(&children[1]);
        assert_eq!(
            (seen.comm(), seen.ranks(), seen.job_ranks()),
            ("half", vec![1], vec![3])
        );
        assert_eq!(failure(&children[0]).cause, Cause::Aborted);
    }
}

#[test]
fn survivors_are_untouched_by_the_old_family() {
    let mut old = world(4);
    old[0].fail(Cause::Revoked);
    let new = each([2, 0], |rank| {
        old[rank].survivors(&[2, 0], &Options::default()).unwrap()
    });
    assert_eq!((new[0].rank(), new[0].job_rank(0)), (0, 2));
    let excluded = old.pop().unwrap();
    drop(old);
    excluded.fail(Cause::Library("late".into()));
    drop(excluded);
    sleep(QUIET);
    each(&new, exercise);
}
