//! Recovery among ranks that are threads.

use std::thread::sleep;

use nccl_host::{Cause, Channel, Error, Options};

use crate::{family::split, support::*};

fn recover(channel: &Channel) -> (Channel, Vec<Option<usize>>) {
    channel.recover(&Options::default()).unwrap()
}

#[test]
fn a_mesh_recovers_and_splits_again() {
    let mesh = |world: &Channel| [world.rank() / 2, world.rank() % 2].map(|c| split(world, "", c));
    each(world(4), |world| {
        let children = mesh(&world);
        world.all_gather("ready", &[]).ok();
        if world.rank() == 0 {
            return drop(children[0].fail(Cause::Panicked("lost".into())));
        }
        children
            .iter()
            .for_each(|child| assert_eq!(failure(child).job_ranks(), [0]));
        let (new, map) = recover(&world);
        assert_eq!(map, [None, Some(0), Some(1), Some(2)]);
        assert!(matches!(
            world.recover(&named("")),
            Err(Error::AlreadyRecovered)
        ));
        drop((world, children));
        assert_eq!(new.job_rank(0), 1);
        mesh(&new).iter().for_each(exercise);
    });
}

#[test]
fn a_late_rank_stays_in() {
    for size in SIZES {
        each(world(size), |channel| {
            if channel.rank() == 1 {
                sleep(2 * QUIET);
            }
            let (new, map) = recover(&channel);
            assert!(map.iter().copied().eq((0..size).map(Some)));
            exercise(&new);
        });
    }
}

#[test]
fn the_last_ranks_find_each_other_however_many_are_gone() {
    let mut channels = world(40);
    channels.retain(|channel| [3, 14, 25].contains(&channel.rank()));
    each(channels, |channel| {
        let (new, _) = recover(&channel);
        assert_eq!([0, 1, 2].map(|rank| new.job_rank(rank)), [3, 14, 25]);
        exercise(&new);
    });
}

#[test]
fn a_rank_that_never_comes_is_out_at_the_limit() {
    for size in SIZES {
        let mut channels = world(size);
        let absent = channels.remove(2);
        each(channels, |channel| {
            let (new, map) = channel.recover(&limited(1500)).unwrap();
            assert_eq!((new.size(), map[2]), (size - 1, None));
        });
        assert!(matches!(
            absent.recover(&Options::default()),
            Err(Error::Excluded)
        ));
    }
}

#[test]
fn a_rank_named_as_stalled_is_not_waited_for_again() {
    let channels = world(3);
    for channel in &channels[1..] {
        channel.recorder().record(&all_reduce(1));
    }
    each(&channels[1..], |channel| {
        assert_eq!(channel.time_out("wait").ranks(), [0]);
        exercise(&recover(channel).0);
    });
    assert!(matches!(
        channels[0].recover(&Options::default()),
        Err(Error::Excluded)
    ));
}

#[test]
fn half_is_no_majority() {
    let channels = world(4);
    each(&channels[..2], |channel| {
        let error = channel.recover(&limited(300)).unwrap_err();
        assert!(matches!(error, Error::NoMajority { .. }), "{error}");
    });
}

#[test]
fn a_remnant_smaller_than_those_left_behind_does_not_go_on() {
    let channels = world(5);
    let mut new = each(&channels[..3], |channel| {
        channel.recover(&limited(1000)).unwrap().0
    });
    new.truncate(1);
    assert!(matches!(
        new[0].recover(&Options::default()),
        Err(Error::NoMajority { .. })
    ));
}

#[test]
fn a_rank_that_was_shrunk_away_does_not_go_on_alone() {
    let mut channels = world(3);
    let excluded = channels.pop().unwrap();
    each(channels, |channel| {
        exercise(&channel.survivors(&[0, 1], &Options::default()).unwrap())
    });
    assert!(matches!(
        excluded.recover(&Options::default()),
        Err(Error::NoMajority { .. })
    ));
}
