//! Ranks that are killed, stopped, or exit without a word.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use nccl_host::{Channel, Options, Placement};

use crate::{
    job::{Job, as_rank, pause, say},
    support::*,
};

/// Joins with no hurry, and goes on in a comm with these options.
fn join(placement: &Placement, options: &Options) -> Channel {
    let world = Channel::from_placement(placement, &Options::default()).unwrap();
    let channel = world
        .subset(&(0..world.size()).collect::<Vec<_>>(), options)
        .unwrap();
    world.all_gather("ready", &[]).unwrap();
    channel
}

/// Recovers until a comm works, and says who is in it.
pub fn go_on(mut channel: Channel) {
    loop {
        channel = match channel.recover(&Options::default()) {
            Ok((new, _)) => new,
            Err(error) => return say(error),
        };
        if channel.all_gather("init", &[]).is_ok() {
            let members: Vec<_> = (0..channel.size())
                .map(|rank| channel.job_rank(rank))
                .collect();
            return say(format_args!("{members:?}"));
        }
    }
}

fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Kills one rank of `size`; the others name it and go on. Prints the times.
fn kill_one(size: usize, victim: usize) {
    as_rank(|placement| {
        let channel = Channel::from_placement(&placement, &Options::default()).unwrap();
        let (sender, failed) = std::sync::mpsc::channel();
        channel.on_failure(Box::new(move |failure| {
            sender.send(failure.clone()).unwrap()
        }));
        say(open_descriptors());
        say(failed.recv().unwrap());
        pause();
        go_on(channel);
    });
    let start = Instant::now();
    let mut job = Job::start(size);
    let busiest = (0..size)
        .map(|rank| job.hear(rank).parse::<usize>().unwrap())
        .skip(1)
        .max();
    assert!(busiest < Some(100), "{busiest:?} descriptors");
    let (started, start) = (start.elapsed(), Instant::now());
    job.kill(victim);
    let others: Vec<_> = (0..size).filter(|&rank| rank != victim).collect();
    for &rank in &others {
        let said = job.hear(rank);
        assert!(
            said.contains(&format!(": rank {victim} (job")) && said.ends_with("died"),
            "{said}"
        );
    }
    let (named, start) = (start.elapsed(), Instant::now());
    job.release(others.clone());
    job.expect(others.clone(), &format!("{others:?}"));
    let recovered = start.elapsed();
    println!("{size} ranks: started {started:.1?}, named {named:.1?}, recovered {recovered:.1?}");
    job.finish(others);
}

#[test]
fn a_killed_rank_is_named_and_the_rest_go_on() {
    for (size, victim) in [(2, 1), (4, 0), (16, 5), (64, 0), (256, 77)] {
        kill_one(size, victim);
    }
}

#[test]
fn a_second_death_at_any_moment_of_recovery_is_survived() {
    as_rank(|placement| {
        let channel = Channel::from_placement(&placement, &Options::default()).unwrap();
        say("joined");
        failure(&channel);
        pause();
        if placement.rank == 1 {
            // It takes part in the agreement, but never in the comm that comes of it.
            let _new = channel.recover(&Options::default());
            pause();
        }
        go_on(channel);
    });
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..12 {
        let size = if round % 4 == 0 { 20 } else { 5 };
        let mut job = Job::start(size);
        job.expect(0..size, "joined");
        job.kill(0);
        job.release(1..size);
        sleep(Duration::from_micros(random.u64(..1 << (5 + round))));
        job.kill(1);
        job.expect(2..size, &format!("{:?}", (2..size).collect::<Vec<_>>()));
        job.finish(2..size);
    }
}

#[test]
fn a_stopped_rank_is_named_at_the_limit_and_told_that_it_is_out() {
    as_rank(|placement| {
        let channel = join(&placement, &limited(1500));
        say("joined");
        pause();
        channel.recorder().record(&all_reduce(1));
        say(failure(&channel));
        go_on(channel);
    });
    for size in SIZES {
        let mut job = Job::start(size);
        job.expect(0..size, "joined");
        job.stop(0);
        job.release(0..size);
        job.expect(1..size, "timed out after 1.5s waiting for rank 0 (");
        job.expect(1..size, &format!("{:?}", (1..size).collect::<Vec<_>>()));
        // Even with all the others gone, it must not go on alone.
        job.finish(1..size);
        job.resume(0);
        job.expect([0], "waiting for rank 0 (");
        job.expect([0], "out of the job");
    }
}

#[test]
fn a_rank_that_stops_after_its_call_is_named_and_confirms_nothing_on_waking() {
    as_rank(|placement| {
        let channel = join(&placement, &limited(1500));
        let mut recorder = channel.recorder();
        recorder.record(&all_reduce(1));
        wait(&channel, &recorder).unwrap();
        if placement.rank == 1 {
            // SAFETY: `raise` touches no memory, and SIGSTOP runs no handler.
            unsafe { libc::raise(libc::SIGSTOP) };
            say(channel.confirmed(&recorder.mark()));
        }
        say(failure(&channel));
    });
    let mut job = Job::start(3);
    job.expect([0, 2], "timed out after 1.5s waiting for rank 1 (");
    job.resume(1);
    job.expect([1], "false");
    job.finish(0..3);
}

#[test]
fn a_job_that_is_suspended_as_a_whole_does_not_time_out() {
    as_rank(|placement| {
        let channel = join(&placement, &limited(3000));
        let mut recorder = channel.recorder();
        if placement.rank == 1 {
            say("ready");
            pause();
        }
        recorder.record(&all_reduce(1));
        channel.request(&recorder.mark());
        say("ready");
        wait(&channel, &recorder).unwrap();
    });
    let mut job = Job::start(2);
    job.expect(0..2, "ready");
    (0..2).for_each(|rank| job.stop(rank));
    sleep(Duration::from_millis(3500));
    (0..2).for_each(|rank| job.resume(rank));
    sleep(2 * QUIET);
    job.release([1]);
    job.finish(0..2);
}

#[test]
fn exit_without_drop_is_an_error_only_for_unmatched_calls() {
    as_rank(|placement| {
        let channel = join(&placement, &Options::default());
        let mut recorder = channel.recorder();
        recorder.record(&all_reduce(1));
        say("called");
        pause();
        if placement.rank == 0 {
            std::process::exit(0);
        }
        sleep(QUIET);
        say(format_args!("{:?}", wait(&channel, &recorder)));
        pause();
        recorder.record(&all_reduce(2));
        say(wait(&channel, &recorder).unwrap_err());
    });
    for size in SIZES {
        let mut job = Job::start(size);
        job.expect(0..size, "called");
        job.release([0]);
        job.finish([0]);
        job.release(1..size);
        job.expect(1..size, "Ok(())");
        job.release(1..size);
        job.expect(1..size, ": rank 0 (job rank 0");
    }
}

#[test]
fn comms_come_and_go_without_leaking_threads_or_descriptors() {
    as_rank(|_| {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let before = (threads(), open_descriptors());
        for _ in 0..20 {
            each(world(3), |channel| exercise(&channel));
            exercise(
                &Channel::from_placement(&Placement::from_env().unwrap(), &named("")).unwrap(),
            );
        }
        eventually(|| ((threads(), open_descriptors()) == before).then_some(()));
    });
    Job::start(1).finish([0]);
}
